// Single elements of global memory, in any real dtype.
#pragma once
#include "common/convert.h"
#include "gpu/memory.h"

namespace bt {
namespace gpu {

template <typename A, typename T>
BT_FN A read_stored(BT_GLOBAL const void* data, i64 at) {
  BT_GLOBAL const T* element = (BT_GLOBAL const T*)data + at;
  touch(element, sizeof(T));
  return from_storage(A(), T(*element));
}

template <typename A>
BT_FN A read_element(BT_GLOBAL const void* data, DType dtype, i64 at, A if_absent) {
  switch (dtype) {
    case kF32: return read_stored<A, float>(data, at);
    case kF16: return read_stored<A, f16>(data, at);
    case kBF16: return read_stored<A, bf16>(data, at);
    case kI64: return read_stored<A, i64>(data, at);
    case kI32: return read_stored<A, int>(data, at);
    case kI16: return read_stored<A, short>(data, at);
    case kI8: return read_stored<A, signed char>(data, at);
    case kU8: return read_stored<A, u8>(data, at);
    case kBool: return read_stored<A, b8>(data, at);
    default: return if_absent;
  }
}

// Less code than read_element(), for a floating dtype.
BT_FN float read_float(BT_GLOBAL const void* data, DType dtype, i64 at) {
  if (dtype == kF32) return read_stored<float, float>(data, at);
  const u16 bits = read_stored<u16, u16>(data, at);
  return dtype == kF16 ? widen(f16(bits)) : widen(bf16(bits));
}

template <typename T, typename A>
BT_FN void write_stored(BT_GLOBAL void* data, i64 at, A value) {
  BT_GLOBAL T* element = (BT_GLOBAL T*)data + at;
  touch(element, sizeof(T));
  *element = to_storage(T(), value);
}

template <typename A>
BT_FN void write_element(BT_GLOBAL void* data, DType dtype, i64 at, A value) {
  switch (dtype) {
    case kF32: return write_stored<float>(data, at, value);
    case kF16: return write_stored<f16>(data, at, value);
    case kBF16: return write_stored<bf16>(data, at, value);
    case kI64: return write_stored<i64>(data, at, value);
    case kI32: return write_stored<int>(data, at, value);
    case kI16: return write_stored<short>(data, at, value);
    case kBool: return write_stored<b8>(data, at, value);
    default: return write_stored<u8>(data, at, value);
  }
}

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
