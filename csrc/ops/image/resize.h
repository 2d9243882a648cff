// Every way of resizing, and its transpose, is a banded matrix for each axis. Positions are exact fractions, so the
// last pixel of a long row is as accurate as the first.
#pragma once
#include "common/images.h"
#include "common/scalar.h"
#include "cpu/kernel.h"

namespace bt {

enum ResizeRule : int { kNearest, kNearestExact, kLinear, kCubic, kArea };

// Output o of `to` lies at (slope o + start) / scale among the `from` inputs. Transposed, the two change roles.
struct ResizeAxis {
  i64 from, to, slope, start, scale;
  float ratio;  // if not 0, the nearest pixel is found with this, which rounds as torch does
  ResizeRule rule;
  int transposed;
};

// Output o reads these inputs, those outside the image as the edge. It is `remainder` past a whole position.
struct Footprint {
  Interval inputs;
  i64 remainder;
};

BT_FN Footprint footprint(BT_CONSTANT ResizeAxis& axis, i64 o) {
  if (axis.ratio != 0.0f) {
    const i64 i = i64(math::rounded_product(float(o) + (axis.rule == kNearest ? 0.0f : 0.5f), axis.ratio));
    return {{i, i + 1}, 0};
  }
  const i64 position = axis.slope * o + axis.start, whole = floor_div(position, axis.scale);
  if (axis.rule == kArea) return {{whole, signed_ceil_div(position + axis.slope, axis.scale)}, 0};
  const int spread = axis.rule == kCubic;
  return {{whole - spread, whole + (axis.rule < kLinear ? 1 : 2 + spread)}, position - whole * axis.scale};
}

// Keys' kernel with a = -3/4, or the triangle, at a distance.
template <typename A>
BT_FN A kernel_at(ResizeRule rule, A distance) {
  const A rest = A(1) - distance;
  if (rule == kLinear) return rest;
  if (distance > A(1)) return A(0.75f) * rest * (A(2) - distance) * (A(2) - distance);
  return rest * (A(1) + distance - A(1.25f) * distance * distance);
}

// The weight of element `source` in element `target` of the result.
template <typename A>
BT_FN A resize_weight(BT_CONSTANT ResizeAxis& axis, i64 target, i64 source) {
  const i64 i = axis.transposed ? target : source;
  const Footprint f = footprint(axis, axis.transposed ? source : target);
  if (axis.rule == kArea)
    return i >= f.inputs.first && i < f.inputs.end ? A(1) / A(f.inputs.end - f.inputs.first) : A(0);
  if (axis.rule < kLinear) return A(min(f.inputs.first, axis.from - 1) == i);
  const i64 whole = f.inputs.first + (axis.rule == kCubic);
  A weight = 0;
  for (i64 tap = f.inputs.first; tap < f.inputs.end; ++tap) {
    if (min(max(tap, i64(0)), axis.from - 1) != i) continue;
    const i64 distance = (tap - whole) * axis.scale - f.remainder;
    weight += kernel_at(axis.rule, A(distance < 0 ? -distance : distance) / A(axis.scale));
  }
  return weight;
}

// A range that includes every source with a nonzero weight in `target`. One whose weight is 0 must not be read: it may
// be infinite.
BT_FN Interval resize_sources(BT_CONSTANT ResizeAxis& axis, i64 target) {
  if (!axis.transposed) {
    const Interval inputs = footprint(axis, target).inputs;
    return clipped(min(inputs.first, axis.from - 1), max(inputs.end, i64(1)), axis.from);
  }
  if (axis.slope == 0) return {0, axis.to};
  const bool smooth = axis.rule == kLinear || axis.rule == kCubic;
  const i64 reach = axis.rule == kCubic ? 2 : 1, low = target - (smooth ? reach : 0), slack = smooth ? 0 : 1;
  return clipped(signed_ceil_div(low * axis.scale - axis.start, axis.slope) - slack,
                 signed_ceil_div((target + reach) * axis.scale - axis.start, axis.slope) + slack, axis.to);
}

struct ResizeParams {
  Images from, to;
  ResizeAxis y, x;
};

BT_CPU_KERNEL(resize, const ResizeParams& p, const void* from, void* to)
// For planes of 8 pixels or more, and few enough for one running sum.
BT_CPU_KERNEL(mean_of_planes, const ResizeParams& p, const void* from, void* to)

}  // namespace bt
