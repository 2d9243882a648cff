// The pointwise engine's dense path, for operands that are all matrices of one half type.
#pragma once
#include "gpu/dense.h"
#include "gpu/pointwise.h"

namespace bt {
namespace gpu {

BT_CONST int kDensePacks = 2;  // for each thread

template <typename Functor, typename T>
struct DensePointwise {
  typedef PointwiseParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = kFlatThreads, kInputs = Arity<Functor>::kInputs, kOutputs = Arity<Functor>::kOutputs;
  BT_CONST int kResidentBlocks = 4;

  static BT_FN i64 start_of(BT_CONSTANT PointwiseOperand& t, u32 row, u32 pack) {
    return t.first + row * t.stride[1] + i64(pack) * kPack;
  }

  static BT_FN void run(Place at, BT_SHARED Shared&, BT_CONSTANT Params& p, BT_GLOBAL const void* in0,
                        BT_GLOBAL const void* in1, BT_GLOBAL const void* in2, BT_GLOBAL const void* in3,
                        BT_GLOBAL const void* in4, BT_GLOBAL void* out0, BT_GLOBAL void* out1, BT_GLOBAL void* out2) {
    BT_GLOBAL const void* in[kPointwiseInputs] = {in0, in1, in2, in3, in4};
    BT_GLOBAL void* out[kPointwiseOutputs] = {out0, out1, out2};
    u32 row[kDensePacks], pack[kDensePacks];
    RawPack raw[kDensePacks][kInputs] = {};
    BT_UNROLL
    for (int n = 0; n < kDensePacks; ++n) {
      row[n] = (u32(at.block) * kDensePacks + n) * kThreads + at.rank;
      pack[n] = pop_index(row[n], u32(p.size[0] / kPack));
      BT_UNROLL
      for (int k = 0; k < kInputs; ++k) {
        BT_GLOBAL const T* from = (BT_GLOBAL const T*)in[k] + start_of(p.in[k], row[n], pack[n]);
        if (row[n] < u32(p.rows)) raw[n][k] = load_dense(from);
      }
    }

    const Arguments<float> args = arguments_of<float, float>(p);
    BT_UNROLL
    for (int n = 0; n < kDensePacks; ++n) {
      if (row[n] >= u32(p.rows)) return;
      Pack inputs[kInputs], outputs[kOutputs];
      BT_UNROLL
      for (int k = 0; k < kInputs; ++k) inputs[k] = unpack(raw[n][k], DTypeOf<T>::value);
      Pointwise<Functor>::apply(inputs, outputs, args);
      BT_UNROLL
      for (int k = 0; k < kOutputs; ++k) {
        // Counted in whole packs, or nvcc splits the store into four.
        BT_GLOBAL Words* packs = (BT_GLOBAL Words*)((BT_GLOBAL T*)out[k] + p.out[k].first);
        store_dense((BT_GLOBAL T*)(packs + ((row[n] * p.out[k].stride[1] >> 3) + pack[n])), outputs[k]);
      }
    }
  }
};

}  // namespace gpu
}  // namespace bt
