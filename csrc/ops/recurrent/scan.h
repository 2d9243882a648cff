// Recurrences whose state has `size` numbers for each channel, and in which channels never meet. For each token:
//
//   h[n] = decay[n] h[n] + b[n] u;   y = scale (the sum of c[n] h[n]) + skip x
//
//   kPerHead  (Mamba 2)   decay[n] = exp(dt rate),      u = dt x,   with a dt and a rate for each head
//   kPerState (Mamba)     decay[n] = exp(dt rate[n]),   u = dt x,   with those for each channel
//   kDelta    (Kimi)      decay[n] = exp(rate[n]),      u = dt (x - the sum of b[n] decay[n] h[n]),
//                         with a dt for each head, and rates for each head and token
#pragma once
#include "common/operand.h"
#include "cpu/kernel.h"

namespace bt {

enum ScanKind : int { kPerHead, kPerState, kDelta };

struct ScanParams {
  i64 sequences, length, heads, channels, groups, size;  // `channels` are those of one head
  Operand x, dt, y;                                      // [batch, length, heads, channels]
  Operand rates;           // [heads, channels, size]; for kDelta [batch, length, heads, size]
  Operand b, c;            // [batch, length, groups, size]
  Operand skip;            // [heads, channels], or absent
  Operand initial, state;  // [sequences, heads, channels, size]. They may be one tensor, and `initial` absent.
  Operand numbers;      // [batch, length], or absent. The state is emptied where a token's differs from the one before.
  PerSequence offsets;  // of sequences that are packed into a batch of 1, or absent
  Real scale;
  ScanKind kind;
};

struct ScanInputs {
  BT_GLOBAL const void *x, *dt, *rates, *b, *c, *skip, *initial, *numbers, *offsets;
};

#define BT_SCAN_INPUTS                                                                                     \
  BT_GLOBAL const void *x, BT_GLOBAL const void *dt, BT_GLOBAL const void *rates, BT_GLOBAL const void *b, \
      BT_GLOBAL const void *c, BT_GLOBAL const void *skip, BT_GLOBAL const void *initial,                  \
      BT_GLOBAL const void *numbers, BT_GLOBAL const void *offsets
#define BT_GATHER_SCAN_INPUTS \
  ScanInputs { x, dt, rates, b, c, skip, initial, numbers, offsets }

// Some channels of one head, over one sequence.
struct ScanStrip {
  i64 sequence, batch, begin, end, head, group, channel;
};

BT_FN ScanStrip strip_of(BT_CONSTANT ScanParams& p, ScanInputs in, i64 sequence, i64 head, i64 channel) {
  const i64 group = head / (p.heads / p.groups);
  if (p.offsets.dtype == kAbsent) return {sequence, sequence, 0, p.length, head, group, channel};
  return {sequence,
          0,
          read_index(in.offsets, p.offsets, sequence),
          read_index(in.offsets, p.offsets, sequence + 1),
          head,
          group,
          channel};
}

BT_FN bool starts_anew(BT_CONSTANT ScanParams& p, ScanInputs in, i64 batch, i64 token) {
  if (p.numbers.dtype == kAbsent || token == 0) return false;
  const i64 at = offset(p.numbers, batch) + token * p.numbers.step;
  return read_index(in.numbers, p.numbers.dtype, at) != read_index(in.numbers, p.numbers.dtype, at - p.numbers.step);
}

BT_CPU_KERNEL(scan, const ScanParams& p, BT_SCAN_INPUTS, void* y, void* state)

// For one token of each row, an initial and a final state, and any kind but kDelta.
BT_CPU_KERNEL(scan_step, const ScanParams& p, BT_SCAN_INPUTS, void* y, void* state)

// The backward sweeps a sequence again and keeps the state that enters each chunk. It then takes the chunks in reverse.
// Its results are contiguous and in the arithmetic type, and the host finishes the sums over channels:
//
//   grad_x, grad_dt   like x
//   grad_rates        [sequences, heads, channels], or for kPerState [..., size]; none for kDelta
//   grad_initial      like the state
//   partials          [batch, length, heads, blocks, parts, size], zeros at first: the gradients of b, of c and of
//                     kDelta's rates, from each block of `block` channels
struct ScanBackwardParams {
  ScanParams in;  // `y` describes the gradient of y, and `state` that of the final state, which may be absent
  i64 block, blocks;
};

BT_FN constexpr int partial_count(ScanKind kind) { return kind == kDelta ? 3 : 2; }

BT_FN i64 partials_at(BT_CONSTANT ScanBackwardParams& p, ScanStrip s, i64 token) {
  const i64 row = ((s.batch * p.in.length + token) * p.in.heads + s.head) * p.blocks + s.channel / p.block;
  return row * partial_count(p.in.kind) * p.in.size;
}

// For kPerHead. The gradients of dt and of the rate stand at a block's first channel, and `partials` is overwritten.
BT_CPU_KERNEL(ssd_backward, const ScanBackwardParams& p, BT_SCAN_INPUTS, const void* grad, const void* grad_state,
              void* grad_x, void* grad_dt, void* grad_rates, void* grad_initial, void* partials)

BT_CPU_KERNEL(scan_backward, const ScanBackwardParams& p, BT_SCAN_INPUTS, const void* grad, const void* grad_state,
              void* grad_x, void* grad_dt, void* grad_rates, void* grad_initial, void* partials)

}  // namespace bt
