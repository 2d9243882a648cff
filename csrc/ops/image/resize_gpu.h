// Taps are worked out where they are used, once for eight channels: a table would cost a launch and a buffer.
#pragma once
#include "gpu/collectives.h"
#include "gpu/images.h"
#include "ops/image/resize.h"

namespace bt {
namespace gpu {

struct Resize {
  typedef ResizeParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = kFlatThreads, kHeld = 4;

  static BT_FN void run(Place at, BT_SHARED Shared&, BT_CONSTANT Params& p, BT_GLOBAL const void* from,
                        BT_GLOBAL void* to) {
    const Pixel own = own_pixel(at, p.to);
    if (own.plane >= p.to.planes) return;
    const Interval ys = resize_sources(p.y, own.y), xs = resize_sources(p.x, own.x);
    Pack sums = splat(-0.0f);
    for (i64 left = xs.first; left < xs.end; left += kHeld) {
      float across[kHeld];
      BT_UNROLL
      for (int i = 0; i < kHeld; ++i) across[i] = left + i < xs.end ? resize_weight<float>(p.x, own.x, left + i) : 0.0f;
      for (i64 y = ys.first; y < ys.end; ++y) {
        const float down = resize_weight<float>(p.y, own.y, y);
        BT_UNROLL
        for (int i = 0; i < kHeld; ++i) {
          const float weight = down * across[i];
          if (weight != 0.0f) add_scaled(sums, weight, load(from, channels_at(p.from, own, y, left + i)));
        }
      }
    }
    store(to, channels_at(p.to, own, own.y, own.x), sums);
  }
};

// For results that have many sources each: a warp shares them.
struct ResizeByWarps {
  typedef ResizeParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = kFlatThreads, kWarps = kThreads / kWarp, kMinSources = 64;

  static BT_FN void run(Place at, BT_SHARED Shared&, BT_CONSTANT Params& p, BT_GLOBAL const void* from,
                        BT_GLOBAL void* to) {
    const Pixel own = nth_pixel(p.to, at.block * kWarps + warp_of(at));
    if (own.plane >= p.to.planes) return;
    const Interval ys = resize_sources(p.y, own.y), xs = resize_sources(p.x, own.x);
    const i64 width = max(xs.end - xs.first, i64(0));
    Pack sums = splat(0.0f);
    for (i64 tap = lane_of(at); tap < (ys.end - ys.first) * width; tap += kWarp) {
      i64 y = tap;
      const i64 x = xs.first + pop_index(y, width);
      const float weight = resize_weight<float>(p.y, own.y, ys.first + y) * resize_weight<float>(p.x, own.x, x);
      if (weight != 0.0f) add_scaled(sums, weight, load(from, channels_at(p.from, own, ys.first + y, x)));
    }
    BT_UNROLL
    for (int i = 0; i < kPack; ++i) sums.v[i] = reduce_lanes<Sum>(sums.v[i], kWarp);
    if (lane_of(at) == 0) store(to, channels_at(p.to, own, own.y, own.x), sums);
  }
};

BT_KERNEL(Resize)
BT_KERNEL(ResizeByWarps)

}  // namespace gpu
}  // namespace bt
