// The first step of attention's backward. With G the gradient of a row's result, and g that of its log-sum-exp:
//
//   mean  = G . out - g
//   dSink = -(sum over the head's rows of the sink's weight times the mean)
#pragma once
#include "common/operand.h"
#include "cpu/kernel.h"

namespace bt {

struct RowMeansParams {
  i64 rows, length, heads, width;
  Operand grad, out;  // [batch, length, heads, width]
  Operand grad_lse;   // [batch, length, heads, 1], or absent
  int remainder;      // whether there is one, laid out as `out` is
};

BT_CPU_KERNEL(row_means, const RowMeansParams& p, const void* grad, const void* grad_lse, const void* out,
              const void* remainder, void* means)

// The statistics and the means are dense, [tokens, heads].
struct SinkGradientParams {
  i64 tokens, heads;
  Operand sinks;
};

BT_CPU_KERNEL(sink_gradient, const SinkGradientParams& p, const void* sinks, const void* statistics, const void* means,
              void* grad_sinks)

}  // namespace bt
