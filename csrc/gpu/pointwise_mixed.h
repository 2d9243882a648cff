// The GPU pointwise engine for calls with an operand that is not floating. Elements differ in size, so there are no
// packs: neighbouring threads take neighbouring elements, and each has a few loads in flight.
#pragma once
#include "gpu/element.h"
#include "gpu/pointwise.h"

namespace bt {
namespace gpu {

BT_CONST int kElementsEach = 4;

BT_FN i64 mixed_blocks(i64 elements) { return ceil_div(elements, kFlatThreads * kElementsEach); }

// The functor computes in A.
template <typename Functor, typename A>
struct PointwiseMixed {
  typedef PointwiseParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = kFlatThreads, kInputs = Arity<Functor>::kInputs, kOutputs = Arity<Functor>::kOutputs;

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
        const i64 index = d + 1 < p.dims ? pop_index(flat, p.size[d]) : flat;
        BT_UNROLL
        for (int k = 0; k < kInputs; ++k) from[k] += index * p.in[k].stride[d];
        BT_UNROLL
        for (int k = 0; k < kOutputs; ++k) to[i][k] += index * p.out[k].stride[d];
      }
      BT_UNROLL
      for (int k = 0; k < kInputs; ++k)
        x[i][k] = read_element(in[k], p.in[k].dtype, p.in[k].first + from[k], number_as(A(), p.in[k].number));
    }

    const Arguments<A> args = arguments_of<A, A>(p);
    BT_UNROLL
    for (int i = 0; i < kElementsEach; ++i) {
      if (first + i * kThreads >= count) break;
      A y[kOutputs];
      apply_functor<Functor>(x[i], y, args);
      BT_UNROLL
      for (int k = 0; k < kOutputs; ++k) write_element(out[k], p.out[k].dtype, p.out[k].first + to[i][k], y[k]);
    }
  }
};

}  // namespace gpu
}  // namespace bt

#define BT_POINTWISE_MIXED(Functor) \
  BT_POINTWISE(Functor)             \
  BT_POINTWISE_MIXED_ONLY(Functor)

#define BT_POINTWISE_MIXED_ONLY(Functor)    \
  namespace gpu {                           \
  BT_KERNEL(PointwiseMixed<Functor, float>) \
  }

#define BT_POINTWISE_INTEGERS(Functor)    \
  namespace gpu {                         \
  BT_KERNEL(PointwiseMixed<Functor, int>) \
  BT_KERNEL(PointwiseMixed<Functor, i64>) \
  }
