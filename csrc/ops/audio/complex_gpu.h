#pragma once
#include "gpu/memory.h"
#include "ops/audio/complex_functors.h"

namespace bt {
namespace gpu {

// A thread has eight elements: one pack of a real operand, or two of a complex one.
template <typename Functor>
struct MapComplex {
  typedef ComplexParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = kFlatThreads, kInputs = Arity<Functor>::kInputs, kOutputs = Arity<Functor>::kOutputs;

  static BT_FN Complex<Pack> load_input(BT_GLOBAL const void* data, BT_CONSTANT ComplexInput& t, bool is_complex,
                                        i64 first, i64 count) {
    const i64 step = t.stride[0];
    if (!is_complex) return {load(data, Span{first, step, count, t.dtype, t.aligned && step == 1}), splat(0.0f)};
    if (step != 2 || t.part != 1) {
      return {load(data, Span{first, step, count, t.dtype, 0}),
              load(data, Span{first + t.part, step, count, t.dtype, 0})};
    }
    const RawPack low = load_raw(data, Span{first, 1, 2 * count, t.dtype, t.aligned});
    const RawPack high = load_raw(data, Span{first + kPack, 1, 2 * count - kPack, t.dtype, t.aligned});
    const Pack halves[2] = {unpack(low, t.dtype), unpack(high, t.dtype)};
    Complex<Pack> z;
    BT_UNROLL
    for (int i = 0; i < kPack; ++i) {
      z.re.v[i] = halves[i / 4].v[i % 4 * 2];
      z.im.v[i] = halves[i / 4].v[i % 4 * 2 + 1];
    }
    return z;
  }

  static BT_FN void run(Place at, BT_SHARED Shared&, BT_CONSTANT Params& p, BT_GLOBAL const void* in0,
                        BT_GLOBAL const void* in1, BT_GLOBAL const void* in2, BT_GLOBAL void* out0,
                        BT_GLOBAL void* out1) {
    BT_GLOBAL const void* in[kComplexInputs] = {in0, in1, in2};
    BT_GLOBAL void* out[kComplexOutputs] = {out0, out1};
    const Cell cell = flat_cell(at, p.size[0]);
    if (cell.row >= p.rows) return;
    const i64 count = p.size[0] - cell.column, first = cell.row * p.size[0] + cell.column;
    i64 outer = cell.row;
    const i64 inner = pop_index(outer, p.size[1]), middle = pop_index(outer, p.size[2]);

    Complex<Pack> inputs[kInputs];
    BT_UNROLL
    for (int k = 0; k < kInputs; ++k) {
      BT_CONSTANT ComplexInput& t = p.in[k];
      const i64 from = cell.column * t.stride[0] + inner * t.stride[1] + middle * t.stride[2] + outer * t.stride[3];
      inputs[k] = load_input(in[k], t, (Functor::kComplexInputBits >> k & 1) != 0, from, count);
    }

    Pack outputs[kOutputs][2];
    BT_UNROLL
    for (int i = 0; i < kPack; ++i) {
      Complex<float> x[kInputs], y[kOutputs];
      BT_UNROLL
      for (int k = 0; k < kInputs; ++k) x[k] = {inputs[k].re.v[i], inputs[k].im.v[i]};
      apply_complex<Functor>(x, y);
      BT_UNROLL
      for (int k = 0; k < kOutputs; ++k) {
        if (Functor::kComplexOutput) {
          outputs[k][i / 4].v[i % 4 * 2] = y[k].re;
          outputs[k][i / 4].v[i % 4 * 2 + 1] = y[k].im;
        } else {
          outputs[k][0].v[i] = y[k].re;
        }
      }
    }

    const int parts = 1 + Functor::kComplexOutput;
    BT_UNROLL
    for (int k = 0; k < kOutputs; ++k) {
      BT_UNROLL
      for (int j = 0; j < parts; ++j)
        store(out[k], Span{parts * first + j * kPack, 1, parts * count - j * kPack, p.out, 1}, outputs[k][j]);
    }
  }
};

BT_KERNEL(MapComplex<ComplexMul>)
BT_KERNEL(MapComplex<ComplexMulConjugate>)
BT_KERNEL(MapComplex<ComplexAbs>)
BT_KERNEL(MapComplex<ComplexAngle>)
BT_KERNEL(MapComplex<ComplexFromPolar>)
BT_KERNEL(MapComplex<ComplexAbsBackward>)
BT_KERNEL(MapComplex<ComplexAngleBackward>)
BT_KERNEL(MapComplex<ComplexFromPolarBackward>)

}  // namespace gpu
}  // namespace bt
