#pragma once
#include "common/operand.h"
#include "cpu/kernel.h"

namespace bt {

// For each token:  S = exp(g) S;  r = v - S^T k;  u = beta r;  S += k u^T;  o = scale S^T q.
//
// Within a chunk that starts from S0, let D[i, j] be the decay from token j to token i, and a[i] that from the start:
//
//   r[i] = v[i] - a[i] S0^T k[i] - sum over j < i of D[i, j] (k[i] . k[j]) u[j]
//   o[i] = scale (a[i] S0^T q[i] + sum over j <= i of D[i, j] (q[i] . k[j]) u[j])
//   S1   = a[last] S0 + sum over j of D[last, j] k[j] u[j]^T
//
// D is a running product, never a difference of summed logarithms, so it is exact to rounding for any g, -inf too.
struct DeltaParams {
  i64 sequences, length, heads, value_heads, key_size, value_size;
  Operand q, k, v;   // [batch, length, heads or value_heads, size]
  Operand g, beta;   // [batch, length, value_heads]
  Operand initial;   // [sequences, value_heads, key_size, value_size], or absent for zeros
  Operand offsets;   // [sequences + 1], if the sequences are packed into a batch of 1
  Operand o, state;  // like v; like initial, which it may be, in the arithmetic type
  Real scale, eps;
  int normalise;  // q and k are first multiplied by rsqrt(sum of squares + eps)
};

// The forward saves nothing. The backward sweeps the sequence again, keeps the state that enters each chunk, and takes
// the chunks in reverse.
struct DeltaBackwardParams {
  DeltaParams in;  // `o` describes the gradient of o, and `state` that of the final state, which may be absent
  Operand grad_q, grad_k, grad_v, grad_g, grad_beta, grad_initial;
};

BT_CONST int kDeltaChunk = 32;

// The tokens of one sequence.
struct TokenRange {
  i64 batch, begin, end;
};

BT_FN TokenRange tokens_of_sequence(BT_CONSTANT DeltaParams& p, BT_GLOBAL const void* offsets, i64 sequence) {
  if (p.offsets.dtype == kAbsent) return {sequence, 0, p.length};
  return {0, read_index(offsets, p.offsets.dtype, sequence * p.offsets.step),
          read_index(offsets, p.offsets.dtype, (sequence + 1) * p.offsets.step)};
}

BT_CPU_KERNEL(delta_rule, const DeltaParams& p, const void* q, const void* k, const void* v, const void* g,
              const void* beta, const void* initial, const void* offsets, void* o, void* state)

BT_CPU_KERNEL(delta_rule_backward, const DeltaBackwardParams& p, const void* q, const void* k, const void* v,
              const void* g, const void* beta, const void* initial, const void* offsets, const void* grad,
              const void* grad_state, void* grad_q, void* grad_k, void* grad_v, void* grad_g, void* grad_beta,
              void* grad_initial)

}  // namespace bt
