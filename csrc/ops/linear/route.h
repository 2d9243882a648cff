#pragma once
#include <ATen/Context.h>

#include "cpu/kernel.h"
#include "math/portable.h"

namespace bt {

// Whether ATen's GEMM beats ours on this processor, for a product with this many rows.
inline bool cpu_vendor_is_faster(at::ScalarType dtype, i64 rows) {
  const cpu::Processor& processor = cpu::processor();
  if (dtype == at::kFloat || dtype == at::kDouble) return processor.tuned_blas && rows >= 32;
  // Without bfloat16 instructions, or without oneDNN, ATen's half GEMM is many times slower than ours.
  const bool one_dnn = at::hasMKLDNN() && at::globalContext().userEnabledMkldnn();
  return dtype == at::kBFloat16 && processor.bf16_dot && one_dnn && rows >= (processor.amx ? 32 : 192);
}

}  // namespace bt
