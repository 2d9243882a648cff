// The parts that a kernel's params struct is made of. They hold no pointers and have the same layout on
// the host, on CUDA and on Metal.
#pragma once
#include "common/portable.h"

namespace bt {

// kAbsent marks an optional tensor that was not given. Only the pointwise engines tell kU8 from kI8, or meet kI16.
enum DType : int { kAbsent, kF32, kF16, kBF16, kF64, kI32, kI64, kBool, kI8, kU8, kI16 };

template <typename T>
struct DTypeOf;
template <>
struct DTypeOf<float> {
  BT_CONST DType value = kF32;
};
template <>
struct DTypeOf<f16> {
  BT_CONST DType value = kF16;
};
template <>
struct DTypeOf<bf16> {
  BT_CONST DType value = kBF16;
};
template <>
struct DTypeOf<int> {
  BT_CONST DType value = kI32;
};
template <>
struct DTypeOf<i64> {
  BT_CONST DType value = kI64;
};
#if !defined(__METAL_VERSION__)
template <>
struct DTypeOf<double> {
  BT_CONST DType value = kF64;
};
#endif

BT_FN constexpr int size_of(DType dtype) {
  return dtype == kBool || dtype == kI8 || dtype == kU8     ? 1
         : dtype == kF16 || dtype == kBF16 || dtype == kI16 ? 2
         : dtype == kF64 || dtype == kI64                   ? 8
                                                            : 4;
}

// The strides, in elements, and the dtype of a tensor of up to four dimensions.
struct Operand {
  i64 stride[3];  // of the leading dimensions; 0 for one of size 1, which therefore broadcasts
  i64 step;       // of the last dimension
  DType dtype;
  int vectorizable;  // step is 1 and the buffer starts on a 16-byte boundary
};

// Where a row starts, given the indices of the leading dimensions.
BT_FN i64 offset(BT_CONSTANT Operand& t, i64 i, i64 j = 0, i64 k = 0) {
  return i * t.stride[0] + j * t.stride[1] + k * t.stride[2];
}

BT_FN i64 read_index(BT_GLOBAL const void* data, DType dtype, i64 at) {
  return dtype == kI64 ? ((BT_GLOBAL const i64*)data)[at] : i64(((BT_GLOBAL const int*)data)[at]);
}

// An integer for each sequence of a batch. A 0-d CPU tensor is passed by value, to any device.
struct PerSequence {
  i64 value;
  i64 step;
  DType dtype;  // kAbsent: use `value`
};

BT_FN i64 read_index(BT_GLOBAL const void* data, BT_CONSTANT PerSequence& t, i64 sequence) {
  return t.dtype == kAbsent ? t.value : read_index(data, t.dtype, sequence * t.step);
}

// A `float` argument. Metal has no double, so the value that float64 kernels need is kept as bits.
struct Real {
  u64 double_bits;
  float value;
};

}  // namespace bt
