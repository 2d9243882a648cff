// The second stage of a reduction over rows: adds up per-chunk partial sums, in a fixed order.
#pragma once
#include "cpu/kernel.h"
#include "math/operand.h"

namespace bt {

struct ColumnSumParams {
  i64 chunks, width;
  Operand partials, out;  // [chunks, width] in the arithmetic type; [width]
};

BT_CPU_KERNEL(column_sum, const ColumnSumParams& p, const void* partials, void* out)

}  // namespace bt
