#pragma once
#include "gpu/element.h"
#include "gpu/math.h"
#include "gpu/rows.h"
#include "ops/attention/means.h"

namespace bt {
namespace gpu {

struct RowMeans {
  typedef RowMeansParams Params;
  typedef RowShared Shared;
  BT_CONST int kThreads = kRowThreads;

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* grad,
                        BT_GLOBAL const float* grad_lse, BT_GLOBAL const void* out, BT_GLOBAL const void* remainder,
                        BT_GLOBAL float* means) {
    const Row row = row_of(at, p.rows, p.width);
    i64 b = row.index;
    const i64 head = pop_index(b, p.heads), token = pop_index(b, p.length);
    float mean = 0.0f;
    for (i64 column = row.first; column < row.width; column += row.jump) {
      const Span from = span(p.out, offset(p.out, b, token, head), column, p.width);
      const Pack g = load(grad, span(p.grad, offset(p.grad, b, token, head), column, p.width));
      const Pack result = load(out, from), rest = p.remainder ? load(remainder, from) : splat(0.0f);
      BT_UNROLL
      for (int i = 0; i < kPack; ++i) mean += g.v[i] * (result.v[i] + rest.v[i]);
    }
    mean = reduce_row<Sum>(at, shared, row, mean);
    if (!row.leader) return;
    if (p.grad_lse.dtype != kAbsent) mean -= read_stored<float, float>(grad_lse, offset(p.grad_lse, b, token, head));
    means[row.index] = mean;
  }
};

// A block for each head.
struct SinkGradient {
  typedef SinkGradientParams Params;
  typedef RowShared Shared;
  BT_CONST int kThreads = kRowThreads;

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* sinks,
                        BT_GLOBAL const float* statistics, BT_GLOBAL const float* means, BT_GLOBAL void* grad_sinks) {
    const float sink = read_float(sinks, p.sinks.dtype, at.block * p.sinks.step);
    float sum = 0.0f;
    for (i64 token = at.rank; token < p.tokens; token += kThreads) {
      const i64 row = token * p.heads + at.block;
      // A row outside all sequences has no weights, and its mean may be NaN.
      const float inverse_total = statistics[2 * row + 1];
      if (inverse_total != 0.0f) sum -= quick_exp(sink - statistics[2 * row]) * inverse_total * means[row];
    }
    sum = reduce_block<Sum, kThreads>(at, shared.slots, sum);
    store_one(grad_sinks, p.sinks.dtype, at.block, sum, at.rank == 0);
  }
};

BT_KERNEL(RowMeans)
BT_KERNEL(SinkGradient)

}  // namespace gpu
}  // namespace bt
