// The GPU pointwise engine: one kernel per functor, for all floating dtypes and layouts, with a pack per thread.
#pragma once
#include "common/pointwise.h"
#include "gpu/memory.h"

namespace bt {
namespace gpu {

template <typename Functor>
struct Pointwise {
  typedef PointwiseParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = kFlatThreads, kInputs = Arity<Functor>::kInputs, kOutputs = Arity<Functor>::kOutputs;

  static BT_FN Span start(BT_CONSTANT PointwiseOperand& t, i64 column, i64 width) {
    return {t.first + column * t.stride[0], t.stride[0], width - column, t.dtype, t.vectorizable};
  }

  static BT_FN void apply(BT_LOCAL const Pack* inputs, BT_LOCAL Pack* outputs, Arguments<float> args) {
    BT_UNROLL
    for (int i = 0; i < kPack; ++i) {
      float x[kInputs], y[kOutputs];
      BT_UNROLL
      for (int k = 0; k < kInputs; ++k) x[k] = inputs[k].v[i];
      apply_functor<Functor>(x, y, args);
      BT_UNROLL
      for (int k = 0; k < kOutputs; ++k) outputs[k].v[i] = y[k];
    }
  }

  static BT_FN void run(Place at, BT_SHARED Shared&, BT_CONSTANT Params& p, BT_GLOBAL const void* in0,
                        BT_GLOBAL const void* in1, BT_GLOBAL const void* in2, BT_GLOBAL const void* in3,
                        BT_GLOBAL const void* in4, BT_GLOBAL void* out0, BT_GLOBAL void* out1, BT_GLOBAL void* out2) {
    BT_GLOBAL const void* in[kPointwiseInputs] = {in0, in1, in2, in3, in4};
    BT_GLOBAL void* out[kPointwiseOutputs] = {out0, out1, out2};
    Cell cell = flat_cell(at, p.size[0]);
    if (cell.row >= p.rows) return;

    Span from[kInputs], to[kOutputs];
    BT_UNROLL
    for (int k = 0; k < kInputs; ++k) from[k] = start(p.in[k], cell.column, p.size[0]);
    BT_UNROLL
    for (int k = 0; k < kOutputs; ++k) to[k] = start(p.out[k], cell.column, p.size[0]);
    for (int d = 1; d < p.dims; ++d) {
      const i64 index = d + 1 < p.dims ? pop_index(cell.row, p.size[d]) : cell.row;
      BT_UNROLL
      for (int k = 0; k < kInputs; ++k) from[k].first += index * p.in[k].stride[d];
      BT_UNROLL
      for (int k = 0; k < kOutputs; ++k) to[k].first += index * p.out[k].stride[d];
    }

    RawPack raw[kInputs] = {};
    Pack inputs[kInputs], outputs[kOutputs];
    BT_UNROLL
    for (int k = 0; k < kInputs; ++k) {
      if (from[k].dtype != kAbsent) raw[k] = load_raw(in[k], from[k]);
    }
    BT_UNROLL
    for (int k = 0; k < kInputs; ++k) {
      inputs[k] = from[k].dtype == kAbsent ? splat(number_as(0.0f, p.in[k].number)) : unpack(raw[k], from[k].dtype);
    }

    apply(inputs, outputs, arguments_of<float, float>(p));
    BT_UNROLL
    for (int k = 0; k < kOutputs; ++k) store(out[k], to[k], outputs[k]);
  }
};

}  // namespace gpu
}  // namespace bt

#define BT_POINTWISE(Functor)   \
  namespace gpu {               \
  BT_KERNEL(Pointwise<Functor>) \
  }
