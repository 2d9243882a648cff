#pragma once
#include "common/activation.h"
#include "common/operand.h"
#include "cpu/kernel.h"

namespace bt {

// The gates, in torch's order: input, forget, candidate and output. V is a GPU thread's float or a CPU vector.
BT_CONST int kInputGate = 0, kForgetGate = 1, kCandidate = 2, kOutputGate = 3, kGates = 4;

// Activates the gates and advances the cell. Returns the hidden state.
template <typename V>
BT_FN V lstm_cell(BT_LOCAL V* gate, BT_LOCAL V& cell) {
  BT_UNROLL
  for (int i = 0; i < kGates; ++i) gate[i] = i == kCandidate ? math::tanh(gate[i]) : math::logistic(gate[i]).value;
  cell = math::fma(gate[kForgetGate], cell, gate[kInputGate] * gate[kCandidate]);
  return gate[kOutputGate] * math::tanh(cell);
}

// Replaces the activated gates with the gradients of their arguments, and takes the cell's gradient a step back.
template <typename V>
BT_FN void lstm_cell_backward(BT_LOCAL V* gate, V before, V after, V grad_hidden, BT_LOCAL V& grad_cell) {
  const V i = gate[kInputGate], f = gate[kForgetGate], g = gate[kCandidate], o = gate[kOutputGate],
          squashed = math::tanh(after), one = V(1);
  const V total = math::fma(grad_hidden * o, one - squashed * squashed, grad_cell);
  gate[kInputGate] = total * g * i * (one - i);
  gate[kForgetGate] = total * before * f * (one - f);
  gate[kCandidate] = total * i * (one - g * g);
  gate[kOutputGate] = grad_hidden * squashed * o * (one - o);
  grad_cell = total * f;
}

// Whatever has no Operand is dense, in the arithmetic type. `hidden` and `cell` [batch, size] are carried through the
// steps in place. `gates` [length, batch, 4 size], activated, and `cells` [length, batch, size] are for the backward.
struct LstmParams {
  i64 length, batch, inputs, size;
  Operand x;           // [length batch, inputs]
  Operand w_ih, w_hh;  // [4 size, inputs], [4 size, size]
  Operand y;           // [length batch, size]
  int keep;            // whether there are `gates` and `cells`
};

BT_CPU_KERNEL(lstm, const LstmParams& p, const void* x, const void* w_ih, const void* w_hh, const void* bias,
              void* hidden, void* cell, void* y, void* gates, void* cells)

// Here `y` describes its gradient, which may be absent, and `hidden` and `cell` carry theirs. The products with x and
// with earlier states have no order in time, and are left to the caller.
BT_CPU_KERNEL(lstm_backward, const LstmParams& p, const void* w_hh, const void* grad_y, const void* gates,
              const void* cells, const void* first_cell, void* hidden, void* cell, void* grad_gates)

}  // namespace bt
