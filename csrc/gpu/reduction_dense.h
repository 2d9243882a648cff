// The reduction engine's dense path: slices that are rows of one matrix, each read once. It adds up in the same order
// as gpu/reduction.h, so the bits of a result do not depend on which of the two had the call.
#pragma once
#include "gpu/dense.h"
#include "gpu/reduction.h"

namespace bt {
namespace gpu {

// A bit for each of a functor's inputs that is a weight or a bias. BT_DENSE_REDUCTION sets it. With any, rows are not
// cut into chunks.
template <typename Functor>
struct WeightsOf;

template <typename Functor, typename T>
struct DenseReduction {
  typedef ReductionParams Params;
  typedef RowShared Shared;
  typedef Passes<Functor> F;
  BT_CONST int kThreads = kRowThreads, kWeights = WeightsOf<Functor>::value;
  BT_CONST int kResidentBlocks = F::kInputs > 1 && kWeights != (1 << F::kInputs) - 2 ? 2 : 3;

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_REDUCTION_BUFFERS) {
    BT_GATHER_REDUCTION_BUFFERS
    const i64 chunks = kWeights ? 1 : p.chunks;
    Row row = row_of(at, p.size[0] * chunks, p.chunk);
    i64 index = row.index;
    const i64 chunk = chunks > 1 ? pop_index(index, chunks) : 0, begin = chunk * p.chunk;
    if (chunks > 1) row.width = min(row.width, p.length - begin);
    index = row.width > 0 ? index : 0;

    Held<T> held[F::kInputs] = {};
    BT_UNROLL
    for (int k = 0; k < F::kInputs; ++k) {
      if (!(kWeights >> k & 1) && row.width > 0)
        held[k] = hold_or_repeat<T>(in[k], index * p.in[k].stride[0] + begin, row);
    }
    const Arguments<float> args = arguments_of<float, float>(p);
    Slice<float> slice = {};
    slice.length = float(int(row.width));
    BT_UNROLL
    for (int k = 0; k < F::kSliceInputs; ++k) {
      const i64 own = index * p.slice_in[k].stride[0];
      slice.in[k] = p.slice_in[k].dtype == kF32
                        ? read_stored<float, float>(slice_in[k], own)
                        : read_element(slice_in[k], p.slice_in[k].dtype, own, number_as(0.0f, p.slice_in[k].number));
    }
    F::between_passes(0, slice, args);

    BT_UNROLL
    for (int pass = 0; pass < F::kPasses; ++pass) {
      const bool is_max = pass == 0 && (F::kOptions & kFirstSumIsMax) != 0;
      float sums[kReductionSums] = {is_max ? -math::infinity() : 0.0f};
      BT_UNROLL
      for (int n = 0; n < kHeldPacks; ++n) {
        Pack inputs[F::kInputs], outputs[kReductionOutputs];
        BT_UNROLL
        for (int k = 0; k < F::kInputs; ++k) {
          inputs[k] = kWeights >> k & 1 ? load_weights<T>(in[k], p.in[k].dtype, row, n, number_as(0.0f, p.in[k].number))
                                        : nth_held(held[k], n);
        }
        const float position = float(int(begin) + held_column(row, n));
        float part[kReductionSums] = {is_max ? -math::infinity() : 0.0f};
        BT_UNROLL
        for (int i = 0; i < kPack; ++i) {
          Element<float> e = {};
          BT_UNROLL
          for (int k = 0; k < F::kInputs; ++k) e.in[k] = inputs[k].v[i];
          e.position = position + float(i);
          F::each_element(pass, slice, e, args);
          BT_UNROLL
          for (int k = 0; k < kReductionOutputs; ++k) outputs[k].v[i] = e.out[k];
          BT_UNROLL
          for (int t = 0; t < kReductionSums; ++t)
            part[t] = is_max && t == 0 ? max_number(part[t], e.term[t]) : part[t] + e.term[t];
        }
        BT_UNROLL
        for (int t = 0; t < kReductionSums; ++t) {
          if (is_held(row, n)) sums[t] = is_max && t == 0 ? max_number(sums[t], part[t]) : sums[t] + part[t];
        }
        BT_UNROLL
        for (int k = 0; k < F::kOutputs; ++k) {
          if (pass + 1 == F::kPasses) store_held<T>(out[k], index * p.out[k].stride[0] + begin, row, n, outputs[k]);
        }
      }
      BT_UNROLL
      for (int t = 0; t < kReductionSums; ++t) {
        if (!F::adds_up(pass, t)) continue;
        slice.total[t] = is_max && t == 0 ? reduce_row<MaxNumber>(at, shared, row, sums[t])
                                          : reduce_row<Sum>(at, shared, row, sums[t]);
      }
      F::between_passes(pass + 1, slice, args);
    }

    BT_UNROLL
    for (int k = 0; k < F::kResults; ++k) {
      if (row.leader && p.result[k].dtype != kAbsent)
        write_stored<float>(result[k], index * p.result[k].stride[0] + chunk * p.result[k].step, slice.result[k]);
    }
  }
};

}  // namespace gpu
}  // namespace bt
