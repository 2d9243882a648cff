// Single elements of global memory, in any float dtype.
#pragma once
#include "gpu/memory.h"

namespace bt {
namespace gpu {

BT_FN Span element(DType dtype, i64 index, bool exists) { return {index, 1, exists ? 1 : 0, dtype, 0}; }

// One that does not exist reads as zero, and is not written.
BT_FN float load_one(BT_GLOBAL const void* data, DType dtype, i64 index, bool exists = true) {
  return load(data, element(dtype, index, exists)).v[0];
}

BT_FN void store_one(BT_GLOBAL void* data, DType dtype, i64 index, float value, bool exists = true) {
  store(data, element(dtype, index, exists), splat(value));
}

}  // namespace gpu
}  // namespace bt
