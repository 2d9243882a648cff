#pragma once
#include "common/activation.h"
#include "common/operand.h"
#include "cpu/kernel.h"

namespace bt {

// With `initial`, or zeros, at the negative times of x, and lag(j) = (taps - 1 - j) dilation:
//
//   y[c, t] = activation(bias[c] + sum over j of weight[c, j] x[c, t - lag(j)])
//
// With ids, a sample reaches only tokens of its own id, `initial` has the first token's, and a negative id is padding,
// whose y is zero. `last` gets the newest samples, or zeros for those that would not reach the last token.
struct ConvParams {
  i64 batch, channels, length, taps, dilation;
  i64 history;            // the length of both states, at least the reach
  Operand x, y;           // [batch, channels, length]
  Operand weight, bias;   // [channels, taps], [channels]
  Operand initial, last;  // [batch, channels, history]
  Operand ids;            // [batch, length]
  Activation activation;
  int in_place;       // the two states are one tensor
  int channels_last;  // as y, or x's gradient, lies
};

BT_FN i64 reach_of(BT_CONSTANT ConvParams& p) { return (p.taps - 1) * p.dilation; }

BT_FN i64 id_at(BT_CONSTANT ConvParams& p, BT_GLOBAL const void* ids, i64 b, i64 t) {
  return read_index(ids, p.ids.dtype, offset(p.ids, b) + max<i64>(t, 0) * p.ids.step);
}

// Whether the sample at `from` counts for the token at `to`. Only a token that exists has an id.
BT_FN bool reaches(BT_CONSTANT ConvParams& p, BT_GLOBAL const void* ids, i64 b, i64 from, i64 to) {
  if (p.ids.dtype == kAbsent || to < 0 || to >= p.length) return true;
  const i64 id = id_at(p, ids, b, to);
  return id >= 0 && id == id_at(p, ids, b, from);
}

BT_CPU_KERNEL(causal_conv, const ConvParams& p, const void* x, const void* weight, const void* bias,
              const void* initial, const void* ids, void* y, void* last)

// The activation's argument is computed again. Time is cut into chunks, each of which writes its sums for the
// weight, and after them those for the bias, to a row of `partials`.
struct ConvBackwardParams {
  ConvParams base;  // `y` and `last` describe their gradients, and `history` is the reach
  Operand grad_x, grad_initial;
  Operand partials;          // [batch chunks, channels (taps + 1)], or absent
  i64 first, chunk, chunks;  // the first starts at or before the earliest sample that has a gradient
};

BT_CPU_KERNEL(causal_conv_backward, const ConvBackwardParams& p, const void* x, const void* weight, const void* bias,
              const void* initial, const void* ids, const void* grad, const void* grad_last, void* grad_x,
              void* grad_initial, void* partials)

// A CPU's lanes run along time, unless channels are the neighbours or there is too little of it.
BT_FN bool lanes_along_time(BT_CONSTANT ConvParams& p) { return !p.channels_last && p.length >= 16; }

// How many tokens a CPU takes at a time, and gives to one task.
BT_FN i64 tile_length(BT_CONSTANT ConvParams& p) { return max<i64>(lanes_along_time(p) ? 1024 : 32, 2 * reach_of(p)); }
BT_FN i64 chunk_tokens(BT_CONSTANT ConvParams& p) { return 8 * tile_length(p); }

}  // namespace bt
