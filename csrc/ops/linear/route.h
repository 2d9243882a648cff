#pragma once
#include <c10/core/ScalarType.h>

#include "cpu/kernel.h"
#include "math/portable.h"

namespace bt {

// Whether ATen's GEMM beats ours on this processor, for a product with this many rows. The right operand's unit
// step is along the depth, as a weight's, or across it, which ours must pack for all but a few rows.
inline bool cpu_vendor_is_faster(c10::ScalarType dtype, i64 rows, bool along_depth) {
  const cpu::Processor& processor = cpu::processor();
  if (dtype == c10::kFloat || dtype == c10::kDouble)
    return processor.tuned_blas && (along_depth ? rows >= 48 : rows == 1 || rows > 4);
  return dtype == c10::kBFloat16 && cpu::vendor_has_bfloat16() && rows >= (processor.amx ? 32 : 192);
}

}  // namespace bt
