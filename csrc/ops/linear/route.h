#pragma once
#include <c10/core/ScalarType.h>

#include "common/portable.h"
#include "cpu/kernel.h"

namespace bt {

struct ProductShape {
  i64 count, rows, columns, depth;
  bool along_depth;  // whether the right operand's unit stride is along the depth, as a weight's is; if not, ours must
                     // pack it
};

// Whether ATen's GEMM beats ours on this processor.
inline bool aten_is_faster_on_cpu(c10::ScalarType dtype, const ProductShape& shape) {
  const cpu::Processor& processor = cpu::processor();
  const auto [count, rows, columns, depth, along_depth] = shape;
  if (dtype == c10::kFloat || dtype == c10::kDouble) {
    // It has a plain loop for a batch of tiny matrices.
    if (count >= 64 && max(max(rows, columns), depth) < 8) return true;
    // Ours does not split the depth between threads.
    const bool one_task = count == 1 && columns < 64 && depth >= 4096;
    return processor.tuned_blas && (one_task || (along_depth ? rows > 64 : rows == 1 || rows > 4));
  }
  return dtype == c10::kBFloat16 && cpu::aten_has_bfloat16() && rows >= (processor.amx ? 32 : 192);
}

}  // namespace bt
