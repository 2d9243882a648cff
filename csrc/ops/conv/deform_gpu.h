#pragma once
#include "gpu/collectives.h"
#include "gpu/images.h"
#include "ops/conv/deform.h"

namespace bt {
namespace gpu {

BT_FN i64 sample_count(BT_CONSTANT DeformParams& p) { return p.images * p.outputs * tap_count(p) * p.groups; }
BT_FN i64 group_width(BT_CONSTANT DeformParams& p) { return fast_div(p.x.inner, p.groups); }

// Samples are numbered by (output, tap, group), as they are stored.
BT_FN Corners<float> nth_corners(BT_CONSTANT DeformParams& p, BT_GLOBAL const float* offsets,
                                 BT_GLOBAL const float* mask, i64 sample) {
  const i64 group = pop_index(sample, p.groups), tap = pop_index(sample, tap_count(p));
  return corners_of(p, offsets, mask, deform_output(p, sample), group, tap);
}

// Of the group's channels that start at `first`, or none if that is negative.
BT_FN Span group_span(BT_CONSTANT DeformParams& p, i64 first, i64 channel) {
  return {first + channel, 1, first < 0 ? 0 : group_width(p) - channel, p.x.dtype, p.x.vectorizable};
}

struct DeformSample {
  typedef DeformParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = kFlatThreads;

  static BT_FN void run(Place at, BT_SHARED Shared&, BT_CONSTANT Params& p, BT_GLOBAL const void* x,
                        BT_GLOBAL const float* offsets, BT_GLOBAL const float* mask, BT_GLOBAL void* samples) {
    const Cell cell = flat_cell(at, group_width(p));
    if (cell.row >= sample_count(p)) return;
    const Corners<float> c = nth_corners(p, offsets, mask, cell.row);
    Pack sums = splat(0.0f);
    BT_UNROLL
    for (int i = 0; i < 4; ++i) add_scaled(sums, corner_weight(c, i), load(x, group_span(p, c.at[i], cell.column)));
    store(samples, group_span(p, cell.row * group_width(p), cell.column), sums);
  }
};

// A few lanes share a sample's channels. x is float32, like the gradients.
struct DeformGradOffsets {
  typedef DeformParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = kFlatThreads;

  static BT_FN int lanes(BT_CONSTANT Params& p) { return lanes_for(ceil_div(group_width(p), kPack)); }

  static BT_FN void run(Place at, BT_SHARED Shared&, BT_CONSTANT Params& p, BT_GLOBAL const void* x,
                        BT_GLOBAL const float* offsets, BT_GLOBAL const float* mask, BT_GLOBAL const void* grad_samples,
                        BT_GLOBAL float* grad_offsets, BT_GLOBAL float* grad_mask) {
    const int team = lanes(p), member = at.rank % team;
    const i64 own = at.block * (kThreads / team) + at.rank / team, sample = min(own, sample_count(p) - 1);
    const Corners<float> c = nth_corners(p, offsets, mask, sample);
    float dots[4] = {};
    for (i64 channel = member * kPack; channel < group_width(p); channel += team * kPack) {
      const Pack grad = load(grad_samples, group_span(p, sample * group_width(p), channel));
      BT_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Pack values = load(x, group_span(p, c.at[i], channel));
        BT_UNROLL
        for (int j = 0; j < kPack; ++j) dots[i] = math::fma(grad.v[j], values.v[j], dots[i]);
      }
    }
    BT_UNROLL
    for (int i = 0; i < 4; ++i) dots[i] = reduce_lanes<Sum>(dots[i], team);
    if (member == 0 && own == sample) write_offset_and_mask_grads(p, c, dots, grad_offsets, grad_mask);
  }
};

// A thread adds one channel of one output's taps, or in order one channel of a whole image's.
struct DeformGradInput {
  typedef DeformParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = kFlatThreads;

  static BT_FN i64 tasks(BT_CONSTANT Params& p) { return p.in_order ? p.images : p.images * p.outputs; }

  static BT_FN void run(Place at, BT_SHARED Shared&, BT_CONSTANT Params& p, BT_GLOBAL const float* offsets,
                        BT_GLOBAL const float* mask, BT_GLOBAL const float* grad_samples, BT_GLOBAL float* grad_x) {
    i64 task = at.block * kThreads + at.rank;
    const i64 channel = pop_index(task, group_width(p)), group = pop_index(task, p.groups),
              rows = p.in_order ? p.outputs : 1;
    if (task >= tasks(p)) return;
    for (i64 row = task * rows; row < (task + 1) * rows; ++row) {
      const DeformOutput o = deform_output(p, row);
      for (i64 tap = 0; tap < tap_count(p); ++tap) {
        const Corners<float> c = corners_of(p, offsets, mask, o, group, tap);
        const float grad = grad_samples[(row * tap_count(p) + tap) * p.x.inner + group * group_width(p) + channel];
        BT_UNROLL
        for (int i = 0; i < 4; ++i) {
          if (c.at[i] >= 0) global_add(grad_x + c.at[i] + channel, corner_weight(c, i) * grad);
        }
      }
    }
  }
};

BT_KERNEL(DeformSample)
BT_KERNEL(DeformGradOffsets)
BT_KERNEL(DeformGradInput)

}  // namespace gpu
}  // namespace bt
