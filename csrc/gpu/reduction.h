// The GPU reduction engine. With lanes along the slices, a team of threads has each slice. With lanes across them, a
// thread has a pack of eight slices, and the block's warps share out the positions. Later passes find their slice in
// cache.
#pragma once
#include "common/reduction.h"
#include "gpu/element.h"
#include "gpu/rows.h"

namespace bt {
namespace gpu {

BT_FN i64 slice_count(BT_CONSTANT ReductionParams& p) {
  return (p.across ? ceil_div(p.size[0], kStrip) : p.size[0]) * p.size[1] * p.size[2] * p.chunks;
}

template <bool kAcross>
struct ReductionShared {
  typedef RowShared Shared;
};
template <>
struct ReductionShared<true> {
  typedef StripShared Shared;
};

// The slice and the positions that a thread works on. A thread that has none still takes part in the block's
// reductions.
struct SlicePosition {
  i64 slice, middle, last, chunk;
  i64 begin, end;
  Row row;
};

// The buffers of a reduction kernel, and the arrays that it reads them from.
#define BT_REDUCTION_BUFFERS                                                                                        \
  BT_GLOBAL const void *in0, BT_GLOBAL const void *in1, BT_GLOBAL const void *in2, BT_GLOBAL const void *in3,       \
      BT_GLOBAL const void *in4, BT_GLOBAL const void *slice_in0, BT_GLOBAL const void *slice_in1,                  \
      BT_GLOBAL const void *slice_in2, BT_GLOBAL const void *slice_in3, BT_GLOBAL const void *slice_in4,            \
      BT_GLOBAL const void *slice_in5, BT_GLOBAL const void *slice_in6, BT_GLOBAL void *out0, BT_GLOBAL void *out1, \
      BT_GLOBAL void *result0, BT_GLOBAL void *result1, BT_GLOBAL void *result2, BT_GLOBAL void *result3,           \
      BT_GLOBAL void *result4
#define BT_GATHER_REDUCTION_BUFFERS                                                                    \
  BT_GLOBAL const void* in[kReductionInputs] = {in0, in1, in2, in3, in4};                              \
  BT_GLOBAL const void* slice_in[kReductionSliceInputs] = {slice_in0, slice_in1, slice_in2, slice_in3, \
                                                           slice_in4, slice_in5, slice_in6};           \
  BT_GLOBAL void* out[kReductionOutputs] = {out0, out1};                                               \
  BT_GLOBAL void* result[kReductionResults] = {result0, result1, result2, result3, result4};

template <typename Functor, bool kAcross>
struct Reduction {
  typedef ReductionParams Params;
  typedef typename ReductionShared<kAcross>::Shared Shared;
  BT_CONST int kThreads = kRowThreads, kOwn = kAcross ? kPack : 1;

  static BT_FN SlicePosition locate(Place at, BT_CONSTANT Params& p) {
    const Row row = row_of(at, slice_count(p), p.chunk);
    i64 flat = kAcross ? at.block : row.index;
    const i64 inner = pop_index(flat, kAcross ? ceil_div(p.size[0], kStrip) : p.chunks),
              outer = pop_index(flat, kAcross ? p.chunks : p.size[0]);
    const i64 chunk = kAcross ? outer : inner, middle = pop_index(flat, p.size[1]), begin = chunk * p.chunk;
    const i64 slice = kAcross ? inner * kStrip + lane_of(at) * kPack : flat < p.size[2] ? outer : p.size[0];
    return {slice, middle, flat, chunk, begin, kAcross || slice < p.size[0] ? min(p.length, begin + p.chunk) : begin,
            row};
  }

  static BT_FN i64 index_of(BT_CONSTANT ReductionOperand& t, SlicePosition own, i64 slice, i64 along) {
    return t.first + slice * t.stride[0] + own.middle * t.stride[1] + own.last * t.stride[2] + along * t.step;
  }

  static BT_FN Span span_at(BT_CONSTANT Params& p, BT_CONSTANT ReductionOperand& t, SlicePosition own, i64 position) {
    return {index_of(t, own, own.slice, position), kAcross ? t.stride[0] : t.step,
            kAcross ? p.size[0] - own.slice : own.end - position, t.dtype, t.vectorizable};
  }

  // A mask or a number comes as float32.
  static BT_FN RawPack fetch_input(BT_GLOBAL const void* data, Span s, float number) {
    if (s.dtype != kAbsent && s.dtype != kBool) return load_raw(data, s);
    Pack pack = splat(number);
    BT_UNROLL
    for (int i = 0; i < kPack; ++i) {
      if (s.dtype == kBool && i < s.count) pack.v[i] = read_stored<float, b8>(data, s.first + i * s.step);
    }
    return round_to(kF32, pack);
  }

  static BT_FN Pack reduce(Place at, BT_SHARED RowShared& shared, SlicePosition own, bool is_max, Pack sums) {
    return splat(is_max ? reduce_row<Max>(at, shared, own.row, sums.v[0])
                        : reduce_row<Sum>(at, shared, own.row, sums.v[0]));
  }

  static BT_FN Pack reduce(Place at, BT_SHARED StripShared& shared, SlicePosition, bool, Pack sums) {
    return sum_strip(at, shared, sums);
  }

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_REDUCTION_BUFFERS) {
    BT_GATHER_REDUCTION_BUFFERS
    const SlicePosition own = locate(at, p);
    const Arguments<float> args = arguments_of<float, float>(p);
    Slice<float> slices[kOwn] = {};
    BT_UNROLL
    for (int i = 0; i < kOwn; ++i) {
      slices[i].length = float(own.end - own.begin);
      BT_UNROLL
      for (int k = 0; k < kReductionSliceInputs; ++k) {
        if (k >= Passes<Functor>::kSliceInputs || own.slice + i >= p.size[0]) continue;
        const i64 index = index_of(p.slice_in[k], own, fast_div(own.slice + i, p.slice_in[k].group), 0);
        slices[i].in[k] = read_element(slice_in[k], p.slice_in[k].dtype, index, number_as(0.0f, p.slice_in[k].number));
      }
      Passes<Functor>::between_passes(0, slices[i], args);
    }

    BT_UNROLL
    for (int pass = 0; pass < Passes<Functor>::kPasses; ++pass) {
      const bool is_max = pass == 0 && (Passes<Functor>::kOptions & kFirstSumIsMax) != 0;
      Pack sums[kReductionSums] = {};
      if (is_max) sums[0] = splat(-math::infinity());
      for (i64 position = own.begin + (kAcross ? warp_of(at) : own.row.first); position < own.end;
           position += kAcross ? kStripWarps : own.row.jump) {
        // Every load is issued before the first is needed.
        RawPack raw[Passes<Functor>::kInputs];
        Pack inputs[Passes<Functor>::kInputs], outputs[kReductionOutputs];
        BT_UNROLL
        for (int k = 0; k < Passes<Functor>::kInputs; ++k)
          raw[k] = fetch_input(in[k], span_at(p, p.in[k], own, position), number_as(0.0f, p.in[k].number));
        BT_UNROLL
        for (int k = 0; k < Passes<Functor>::kInputs; ++k)
          inputs[k] = unpack(raw[k], p.in[k].dtype == kF16 || p.in[k].dtype == kBF16 ? p.in[k].dtype : kF32);
        float part[kReductionSums] = {};
        BT_UNROLL
        for (int i = 0; i < kPack; ++i) {
          Element<float> e = {};
          BT_UNROLL
          for (int k = 0; k < Passes<Functor>::kInputs; ++k) e.in[k] = inputs[k].v[i];
          e.position = float(int(position) + i);
          Passes<Functor>::each_element(pass, slices[i % kOwn], e, args);
          BT_UNROLL
          for (int k = 0; k < kReductionOutputs; ++k) outputs[k].v[i] = e.out[k];
          BT_UNROLL
          for (int t = 0; t < kReductionSums; ++t) {
            if (!Passes<Functor>::adds_up(pass, t) || (!kAcross && position + i >= own.end)) continue;
            if (is_max && t == 0) {
              sums[0].v[0] = max(sums[0].v[0], e.term[0]);
            } else if (kAcross) {
              sums[t].v[i] += e.term[t];
            } else {
              part[t] += e.term[t];
            }
          }
        }
        BT_UNROLL
        for (int t = 0; t < kReductionSums; ++t) sums[t].v[0] += part[t];
        BT_UNROLL
        for (int k = 0; k < kReductionOutputs; ++k) {
          if (k < Passes<Functor>::kOutputs && pass + 1 == Passes<Functor>::kPasses && p.out[k].dtype != kAbsent)
            store(out[k], span_at(p, p.out[k], own, position), outputs[k]);
        }
      }
      BT_UNROLL
      for (int t = 0; t < kReductionSums; ++t) {
        if (!Passes<Functor>::adds_up(pass, t)) continue;
        const Pack totals = reduce(at, shared, own, is_max && t == 0, sums[t]);
        BT_UNROLL
        for (int i = 0; i < kOwn; ++i) slices[i].total[t] = totals.v[i];
      }
      BT_UNROLL
      for (int i = 0; i < kOwn; ++i) Passes<Functor>::between_passes(pass + 1, slices[i], args);
    }

    if (kAcross ? warp_of(at) > 0 : !own.row.leader) return;
    BT_UNROLL
    for (int k = 0; k < kReductionResults; ++k) {
      BT_UNROLL
      for (int i = 0; i < kOwn; ++i) {
        if (k >= Passes<Functor>::kResults || p.result[k].dtype == kAbsent || own.slice + i >= p.size[0]) continue;
        write_element(result[k], p.result[k].dtype, index_of(p.result[k], own, own.slice + i, own.chunk),
                      slices[i].result[k]);
      }
    }
  }
};

}  // namespace gpu
}  // namespace bt

#define BT_REDUCTION(Functor)          \
  namespace gpu {                      \
  BT_KERNEL(Reduction<Functor, false>) \
  }

#define BT_REDUCTION_BOTH_WAYS(Functor) \
  BT_REDUCTION(Functor)                 \
  namespace gpu {                       \
  BT_KERNEL(Reduction<Functor, true>)   \
  }
