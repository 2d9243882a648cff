// A thread for eight channels of one pixel, which share its index arithmetic. Neighbouring threads take neighbouring
// addresses in either layout: the next eight channels, or the next pixel of the same eight planes.
#pragma once
#include "common/images.h"
#include "gpu/memory.h"

namespace bt {
namespace gpu {

struct Pixel {
  i64 plane, y, x, channel;  // the last block has threads whose plane is past the end
};

BT_FN i64 pixel_packs(BT_CONSTANT Images& t) {
  return (t.inner > 1 ? t.planes * ceil_div(t.inner, kPack) : ceil_div(t.planes, kPack)) * t.height * t.width;
}

BT_FN i64 pixel_blocks(BT_CONSTANT Images& t) { return ceil_div(pixel_packs(t), kFlatThreads); }

BT_FN Pixel nth_pixel(BT_CONSTANT Images& t, i64 flat) {
  const i64 channel = t.inner > 1 ? pop_index(flat, ceil_div(t.inner, kPack)) * kPack : 0;
  const i64 x = pop_index(flat, t.width), y = pop_index(flat, t.height);
  return {t.inner > 1 ? flat : flat * kPack, y, x, channel};
}

BT_FN Pixel own_pixel(Place at, BT_CONSTANT Images& t) { return nth_pixel(t, at.block * kFlatThreads + at.rank); }

// The same channels, at (y, x) of images that have the same planes and layout.
BT_FN Span channels_at(BT_CONSTANT Images& t, Pixel own, i64 y, i64 x) {
  const i64 first = pixel_offset(t, own.plane, y, x) + own.channel;
  if (t.inner > 1) return {first, 1, t.inner - own.channel, t.dtype, t.vectorizable};
  return {first, t.height * t.width, t.planes - own.plane, t.dtype, 0};
}

BT_FN void add_scaled(BT_LOCAL Pack& sums, float weight, Pack values) {
  BT_UNROLL
  for (int i = 0; i < kPack; ++i) sums.v[i] = math::fma(weight, values.v[i], sums.v[i]);
}

}  // namespace gpu
}  // namespace bt
