// A block's lanes are 32 pixels and its warps are subpixels, so that it reads whole lines of the weights, and between
// its warps whole lines of the fine image.
#pragma once
#include "gpu/element.h"
#include "ops/image/convex.h"

namespace bt {
namespace gpu {

BT_CONST int kConvexThreads = 256, kConvexWarps = kConvexThreads / kWarp;

// `parts` blocks share each 32 pixels.
BT_FN i64 convex_blocks(BT_CONSTANT ConvexParams& p, i64 parts) {
  return p.batch * ceil_div(p.height * p.width, kWarp) * parts;
}
BT_FN i64 subpixel_parts(BT_CONSTANT ConvexParams& p) { return ceil_div(p.factor * p.factor, kConvexWarps); }

struct CoarsePixel {
  i64 sample, pixel, part, pixels;

  static BT_FN CoarsePixel for_thread(Place at, BT_CONSTANT ConvexParams& p, i64 parts) {
    i64 flat = at.block;
    const i64 pixels = p.height * p.width, part = pop_index(flat, parts),
              first = pop_index(flat, ceil_div(pixels, kWarp)) * kWarp;
    return {flat, first + lane_of(at), part, pixels};
  }
};

BT_FN i64 weight_index(BT_CONSTANT ConvexParams& p, CoarsePixel c, int k, i64 subpixel) {
  return ((c.sample * kNeighbours + k) * p.factor * p.factor + subpixel) * c.pixels + c.pixel;
}

BT_FN i64 neighbour_index(BT_CONSTANT ConvexParams& p, CoarsePixel c, i64 channel, int k) {
  return ((c.sample * p.channels + channel) * kNeighbours + k) * c.pixels + c.pixel;
}

// In channel 0.
BT_FN i64 fine_index(BT_CONSTANT ConvexParams& p, CoarsePixel c, i64 subpixel) {
  const i64 x = pop_index(c.pixel, p.width), column = pop_index(subpixel, p.factor);
  return (((c.sample * p.channels * p.height + c.pixel) * p.factor + subpixel) * p.width + x) * p.factor + column;
}

BT_FN void load_shares(BT_CONSTANT ConvexParams& p, BT_GLOBAL const void* weights, CoarsePixel c, i64 subpixel,
                       BT_LOCAL float* share) {
  BT_UNROLL
  for (int k = 0; k < kNeighbours; ++k) share[k] = load_one(weights, p.weights, weight_index(p, c, k, subpixel));
  float max_logit = share[0], total = 0.0f;
  BT_UNROLL
  for (int k = 1; k < kNeighbours; ++k) max_logit = math::at_least(max_logit, share[k]);
  BT_UNROLL
  for (int k = 0; k < kNeighbours; ++k) total = total + (share[k] = math::exp_of_negative(share[k] - max_logit));
  total = 1.0f / total;
  BT_UNROLL
  for (int k = 0; k < kNeighbours; ++k) share[k] = share[k] * total;
}

struct Convex {
  typedef ConvexParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = kConvexThreads;

  static BT_FN void run(Place at, BT_SHARED Shared&, BT_CONSTANT Params& p, BT_GLOBAL const float* neighbours,
                        BT_GLOBAL const void* weights, BT_GLOBAL void* fine) {
    const CoarsePixel c = CoarsePixel::for_thread(at, p, subpixel_parts(p));
    const i64 subpixel = c.part * kConvexWarps + warp_of(at), subpixels = p.factor * p.factor;
    if (c.pixel >= c.pixels || subpixel >= subpixels) return;
    float share[kNeighbours];
    load_shares(p, weights, c, subpixel, share);
    for (i64 channel = 0, to = fine_index(p, c, subpixel); channel < p.channels;
         ++channel, to += subpixels * c.pixels) {
      float sum = 0.0f;
      BT_UNROLL
      for (int k = 0; k < kNeighbours; ++k)
        sum = math::fma(share[k], neighbours[neighbour_index(p, c, channel, k)], sum);
      store_one(fine, p.fine, to, sum);
    }
  }
};

struct ConvexWeightsGradient {
  typedef ConvexParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = kConvexThreads;

  static BT_FN void run(Place at, BT_SHARED Shared&, BT_CONSTANT Params& p, BT_GLOBAL const float* neighbours,
                        BT_GLOBAL const void* weights, BT_GLOBAL const void* grad, BT_GLOBAL void* grad_weights) {
    const CoarsePixel c = CoarsePixel::for_thread(at, p, subpixel_parts(p));
    const i64 subpixel = c.part * kConvexWarps + warp_of(at), subpixels = p.factor * p.factor;
    if (c.pixel >= c.pixels || subpixel >= subpixels) return;
    float share[kNeighbours], grad_share[kNeighbours] = {};
    load_shares(p, weights, c, subpixel, share);
    for (i64 channel = 0, from = fine_index(p, c, subpixel); channel < p.channels;
         ++channel, from += subpixels * c.pixels) {
      const float g = load_one(grad, p.fine, from);
      BT_UNROLL
      for (int k = 0; k < kNeighbours; ++k)
        grad_share[k] = math::fma(g, neighbours[neighbour_index(p, c, channel, k)], grad_share[k]);
    }
    softmax_backward(share, grad_share);
    BT_UNROLL
    for (int k = 0; k < kNeighbours; ++k)
      store_one(grad_weights, p.weights, weight_index(p, c, k, subpixel), grad_share[k]);
  }
};

// A block sums over all subpixels, for as many channels as optical flow has.
struct ConvexNeighboursGradient {
  typedef ConvexParams Params;
  BT_CONST int kThreads = kConvexThreads, kChannels = 2, kSums = kChannels * kNeighbours;
  struct Shared {
    float sums[kSums][kConvexWarps][kWarp];
  };

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* weights,
                        BT_GLOBAL const void* grad, BT_GLOBAL float* grad_neighbours) {
    const CoarsePixel c = CoarsePixel::for_thread(at, p, ceil_div(p.channels, kChannels));
    const i64 first = c.part * kChannels, subpixels = p.factor * p.factor;
    float sums[kSums] = {}, share[kNeighbours];
    for (i64 subpixel = warp_of(at); subpixel < subpixels && c.pixel < c.pixels; subpixel += kConvexWarps) {
      load_shares(p, weights, c, subpixel, share);
      const i64 from = fine_index(p, c, subpixel);
      BT_UNROLL
      for (int j = 0; j < kChannels; ++j) {
        const float g = load_one(grad, p.fine, from + (first + j) * subpixels * c.pixels, first + j < p.channels);
        BT_UNROLL
        for (int k = 0; k < kNeighbours; ++k)
          sums[j * kNeighbours + k] = math::fma(g, share[k], sums[j * kNeighbours + k]);
      }
    }
    BT_UNROLL
    for (int i = 0; i < kSums; ++i) shared.sums[i][warp_of(at)][lane_of(at)] = sums[i];
    barrier();
    for (int i = warp_of(at); i < kSums && first + i / kNeighbours < p.channels && c.pixel < c.pixels;
         i += kConvexWarps) {
      float total = 0.0f;
      BT_UNROLL
      for (int warp = 0; warp < kConvexWarps; ++warp) total += shared.sums[i][warp][lane_of(at)];
      grad_neighbours[neighbour_index(p, c, first + i / kNeighbours, i % kNeighbours)] = total;
    }
  }
};

BT_KERNEL(Convex)
BT_KERNEL(ConvexWeightsGradient)
BT_KERNEL(ConvexNeighboursGradient)

}  // namespace gpu
}  // namespace bt
