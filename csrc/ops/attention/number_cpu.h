#pragma once
#include "cpu/vec.h"

namespace bt::cpu::BT_ISA {

// One element of a floating tensor.
template <typename A>
BT_FN A read_number(const void* data, DType dtype, i64 at) {
  if (dtype == kBF16) return widen(static_cast<const bf16*>(data)[at]);
  if (dtype == kF16) return widen(static_cast<const f16*>(data)[at]);
  return static_cast<const A*>(data)[at];
}

}  // namespace bt::cpu::BT_ISA
