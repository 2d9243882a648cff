// Finite scalar quantisation, of contiguous rows.
#pragma once
#include "common/operand.h"
#include "common/vec_math.h"
#include "cpu/kernel.h"

namespace bt {

// Each dimension has at least two levels, and an index has 63 bits.
BT_CONST int kMaxFsqDims = 62;

struct FsqLevel {
  Real range, shift;
  int count;
};

struct FsqParams {
  i64 rows;
  int dims;
  DType dtype;
  FsqLevel level[kMaxFsqDims];
};

// A dimension's constants. V is a GPU thread's float or a CPU vector.
template <typename V>
struct FsqScale {
  V range, shift, offset, half_count;
};

template <typename V>
struct FsqCode {
  V value, digit;  // the digit of NaN is 0
};

template <typename V>
BT_FN FsqCode<V> fsq_code(V x, FsqScale<V> s) {
  const V digit = math::round_to_even(s.range * math::tanh(x + s.shift) - s.offset) + s.half_count;
  return {(digit - s.half_count) / s.half_count, math::select(digit > V(0), digit, V(0))};
}

// The value's derivative, with the rounding left out: the straight-through estimator.
template <typename V>
BT_FN V fsq_slope(V x, FsqScale<V> s) {
  const V t = math::tanh(x + s.shift);
  return (V(1) - t * t) * (s.range / s.half_count);
}

// With a grad, `out` is the gradient of x, and there are no indices.
BT_CPU_KERNEL(fsq_quantize, const FsqParams& p, const void* grad, const void* x, void* out, i64* indices)

}  // namespace bt
