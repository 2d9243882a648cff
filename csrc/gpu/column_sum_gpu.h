#pragma once
#include "gpu/rows.h"
#include "math/column_sum.h"

namespace bt {
namespace gpu {

// A block per strip.
struct ColumnSum {
  typedef ColumnSumParams Params;
  typedef StripShared Shared;
  BT_CONST int kThreads = kRowThreads;

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const float* partials,
                        BT_GLOBAL void* out) {
    const i64 column = at.block * kStrip + lane_of(at) * kPack;
    Pack sums = splat(0.0f);
    for (i64 chunk = warp_of(at); chunk < p.chunks; chunk += kStripWarps) {
      const Pack part = load(partials, span_of<float>(p.partials, offset(p.partials, chunk), column, p.width));
      BT_UNROLL
      for (int i = 0; i < kPack; ++i) sums.v[i] += part.v[i];
    }
    sums = sum_strip(at, shared, sums);
    if (warp_of(at) == 0) store(out, span(p.out, 0, column, p.width), sums);
  }
};

BT_KERNEL(ColumnSum)

}  // namespace gpu
}  // namespace bt
