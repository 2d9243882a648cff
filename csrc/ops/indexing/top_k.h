#pragma once
#include "common/operand.h"
#include "cpu/kernel.h"

namespace bt {

// The k largest of each row, in order. NaN is above everything, and of equals the lower index comes first.
struct TopKParams {
  i64 rows, width, k;
  Operand x;
  int with_values;
};

BT_CPU_KERNEL(top_k, const TopKParams& p, const void* x, void* values, i64* indices)

}  // namespace bt
