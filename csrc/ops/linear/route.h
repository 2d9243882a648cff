#pragma once
#include <c10/core/ScalarType.h>

#include "cpu/kernel.h"
#include "math/portable.h"

namespace bt {

// Whether ATen's GEMM beats ours on this processor, for a product with this many rows.
inline bool cpu_vendor_is_faster(c10::ScalarType dtype, i64 rows) {
  const cpu::Processor& processor = cpu::processor();
  if (dtype == c10::kFloat || dtype == c10::kDouble) return processor.tuned_blas && rows >= 32;
  return dtype == c10::kBFloat16 && cpu::vendor_has_bfloat16() && rows >= (processor.amx ? 32 : 192);
}

}  // namespace bt
