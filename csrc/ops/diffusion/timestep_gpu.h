#pragma once
#include "gpu/element.h"
#include "ops/diffusion/timestep.h"

namespace bt {
namespace gpu {

BT_CONST int kTimestepSlice = 256;

// Some of the frequencies, in turns a timestep, each as a float and what that leaves out.
struct TimestepSliceParams {
  TimestepParams base;
  i64 first, count;
  float high[kTimestepSlice], low[kTimestepSlice];
};

struct EmbedTimesteps {
  typedef TimestepSliceParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = kFlatThreads;

  static BT_FN void run(Place at, BT_SHARED Shared&, BT_CONSTANT Params& p, BT_GLOBAL const void* steps,
                        BT_GLOBAL float* embedding) {
    i64 row = at.block * kThreads + at.rank;
    const i64 i = pop_index(row, p.count);
    if (row >= p.base.rows) return;
    const float time = read_element(steps, p.base.steps, row, 0.0f), turns = math::rounded_product(time, p.high[i]);
    const float lost = math::fma(time, p.low[i], math::fma(time, p.high[i], -turns));
    const float angle = (turns - math::round_to_even(turns) + lost) * 6.28318531f;
    embedding[row * p.base.dim + p.base.sines + p.first + i] = math::sin(angle);
    embedding[row * p.base.dim + p.base.cosines + p.first + i] = math::cos(angle);
  }
};

BT_KERNEL(EmbedTimesteps)

}  // namespace gpu
}  // namespace bt
