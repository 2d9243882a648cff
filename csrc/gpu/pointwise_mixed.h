// The GPU pointwise engine for calls with an operand that is not floating. Elements differ in size, so there are no
// packs: neighbouring threads take neighbouring elements, and each has a few loads in flight.
#pragma once
#include "gpu/pointwise.h"
#include "math/convert.h"

namespace bt {
namespace gpu {

template <typename A, typename T>
BT_FN A read_stored(BT_GLOBAL const void* data, i64 at) {
  BT_GLOBAL const T* element = (BT_GLOBAL const T*)data + at;
  touch(element, sizeof(T));
  return stored_to(A(), T(*element));
}

template <typename A>
BT_FN A read_element(BT_GLOBAL const void* data, BT_CONSTANT PointwiseOperand& t, i64 at) {
  switch (t.dtype) {
    case kF32: return read_stored<A, float>(data, at);
    case kF16: return read_stored<A, f16>(data, at);
    case kBF16: return read_stored<A, bf16>(data, at);
    case kI64: return read_stored<A, i64>(data, at);
    case kI32: return read_stored<A, int>(data, at);
    case kI16: return read_stored<A, short>(data, at);
    case kI8: return read_stored<A, signed char>(data, at);
    case kU8: return read_stored<A, u8>(data, at);
    case kBool: return read_stored<A, b8>(data, at);
    default: return number_as(A(), t.number);
  }
}

template <typename T, typename A>
BT_FN void write_stored(BT_GLOBAL void* data, i64 at, A value) {
  BT_GLOBAL T* element = (BT_GLOBAL T*)data + at;
  touch(element, sizeof(T));
  *element = stored_as(T(), value);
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

BT_CONST int kElementsEach = 4;

BT_FN i64 mixed_blocks(i64 elements) { return ceil_div(elements, kFlatThreads * kElementsEach); }

// The formula computes in A.
template <typename Formula, typename A>
struct PointwiseMixed {
  typedef PointwiseParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = kFlatThreads, kInputs = Formula::kInputs, kOutputs = Formula::kOutputs;

  static BT_FN void run(Place at, BT_SHARED Shared&, BT_CONSTANT Params& p, BT_GLOBAL const void* in0,
                        BT_GLOBAL const void* in1, BT_GLOBAL const void* in2, BT_GLOBAL const void* in3,
                        BT_GLOBAL const void* in4, BT_GLOBAL void* out0, BT_GLOBAL void* out1, BT_GLOBAL void* out2) {
    BT_GLOBAL const void* in[kPointwiseInputs] = {in0, in1, in2, in3, in4};
    BT_GLOBAL void* out[kPointwiseOutputs] = {out0, out1, out2};
    const i64 first = at.block * (kThreads * kElementsEach) + at.rank, count = p.rows * p.size[0];

    A x[kElementsEach][kInputs] = {};
    i64 to[kElementsEach][kOutputs] = {};
    BT_UNROLL
    for (int i = 0; i < kElementsEach; ++i) {
      i64 flat = first + i * kThreads, from[kInputs] = {};
      if (flat >= count) break;
      for (int d = 0; d < p.dims; ++d) {
        const i64 index = d + 1 < p.dims ? peel(flat, p.size[d]) : flat;
        BT_UNROLL
        for (int k = 0; k < kInputs; ++k) from[k] += index * p.in[k].stride[d];
        BT_UNROLL
        for (int k = 0; k < kOutputs; ++k) to[i][k] += index * p.out[k].stride[d];
      }
      BT_UNROLL
      for (int k = 0; k < kInputs; ++k) x[i][k] = read_element<A>(in[k], p.in[k], p.in[k].first + from[k]);
    }

    const Arguments<A> args = arguments_of<A, A>(p);
    BT_UNROLL
    for (int i = 0; i < kElementsEach; ++i) {
      if (first + i * kThreads >= count) break;
      A y[kOutputs];
      Formula::apply(x[i], y, args);
      BT_UNROLL
      for (int k = 0; k < kOutputs; ++k) write_element(out[k], p.out[k].dtype, p.out[k].first + to[i][k], y[k]);
    }
  }
};

}  // namespace gpu
}  // namespace bt

#define BT_POINTWISE_MIXED(Formula) \
  BT_POINTWISE(Formula)             \
  BT_POINTWISE_MIXED_ONLY(Formula)

#define BT_POINTWISE_MIXED_ONLY(Formula)    \
  namespace gpu {                           \
  BT_KERNEL(PointwiseMixed<Formula, float>) \
  }

#define BT_POINTWISE_INTEGERS(Formula)    \
  namespace gpu {                         \
  BT_KERNEL(PointwiseMixed<Formula, int>) \
  BT_KERNEL(PointwiseMixed<Formula, i64>) \
  }
