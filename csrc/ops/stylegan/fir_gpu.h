#pragma once
#include "gpu/element.h"
#include "gpu/images.h"
#include "ops/stylegan/bias_act.h"
#include "ops/stylegan/fir.h"

namespace bt {
namespace gpu {

// A block takes one tile of one plane through every pass. Each pass reads from one end of shared memory, and writes to
// the other.
struct FirTiled {
  typedef FirParams Params;
  BT_CONST int kThreads = 256, kCells = 8192, kRows = 4;
  struct Shared {
    float cells[kCells];
  };

  static BT_FN i64 area(Patch patch) { return patch.height * patch.width; }

  // The guide leaves a byte for each element between the filters, at the start.
  static BT_FN i64 reserved(BT_CONSTANT Params& p, Patch between) {
    return p.between == kSlopeBetween ? ceil_div(area(between), 4) : 0;
  }

  static BT_FN i64 cells_for(BT_CONSTANT FirFilter& f, Patch to) {
    i64 maximum = 0;
    for (int i = 0; i < f.passes; ++i)
      maximum = max(maximum, area(source_patch(f, to, i)) + area(source_patch(f, to, i + 1)));
    return maximum;
  }

  static BT_FN bool fits(BT_CONSTANT Params& p) {
    const Patch tile = {0, 0, p.tile_height, p.tile_width}, between = source_patch(p.second, tile);
    if (max(between.height, between.width) > kCells) return false;
    const i64 maximum = max(cells_for(p.second, tile), max(cells_for(p.first, between), cells_for(p.guiding, between)));
    return reserved(p, between) + maximum <= kCells;
  }

  static BT_FN void read(Place at, BT_SHARED float* to, BT_CONSTANT Images& t, BT_GLOBAL const void* data, i64 plane,
                         float bias, Patch patch) {
    const int width = int(patch.width), count = int(area(patch));
    for (int i = at.rank; i < count; i += kThreads) {
      const i64 y = patch.top + i / width, x = patch.left + i % width;
      const bool inside = u64(y) < u64(t.height) && u64(x) < u64(t.width);
      to[i] = inside ? load_one(data, t.dtype, pixel_offset(t, plane, y, x)) + bias : 0.0f;
    }
    barrier();
  }

  // A thread sums kRows outputs of one column that are `up` rows apart, and so share their weights.
  static BT_FN void pass(Place at, BT_CONSTANT FirPass& f, int weighted, BT_GLOBAL const float* weights,
                         BT_SHARED const float* from, BT_SHARED float* to, Patch target) {
    const Patch source = source_patch(f, target);
    const int width = int(target.width), height = int(target.height), pitch = int(source.width);
    const int up = int(min(f.y.up, target.height)), groups = ceil_div(height, up * kRows) * up;
    for (int i = at.rank; i < groups * width; i += kThreads) {
      const int column = i % width, group = i / width, row = group / up * up * kRows + group % up;
      if (row >= height) continue;
      const Phase y = phase_of(f.y, target.top + row), x = phase_of(f.x, target.left + column);
      int start[kRows];
      float sums[kRows] = {};
      BT_UNROLL
      for (int j = 0; j < kRows; ++j)
        start[j] =
            int(y.input - source.top + (row + j * up < height ? j * f.y.down : 0)) * pitch + int(x.input - source.left);
      for (int tap_y = int(y.tap), line = 0; tap_y < int(f.y.taps); tap_y += int(f.y.up), line += pitch) {
        for (int tap_x = int(x.tap), cell = line; tap_x < int(f.x.taps); tap_x += int(f.x.up), ++cell) {
          const float weight = fir_weight(f, weighted, weights, tap_y * f.x.taps + tap_x);
          BT_UNROLL
          for (int j = 0; j < kRows; ++j) sums[j] = math::fma(weight, from[start[j] + cell], sums[j]);
        }
      }
      BT_UNROLL
      for (int j = 0; j < kRows; ++j) {
        if (row + j * up < height) to[(row + j * up) * width + column] = sums[j] * f.gain.value;
      }
    }
    barrier();
  }

  // The input starts at cell `from`. Returns where the output does.
  static BT_FN int filter(Place at, BT_SHARED float* cells, int low, int from, BT_CONSTANT FirFilter& f,
                          BT_GLOBAL const float* weights, Patch to) {
    for (int i = 0; i < f.passes; ++i) {
      const Patch target = source_patch(f, to, i + 1);
      const int other = from == low ? kCells - int(area(target)) : low;
      pass(at, f.pass[i], f.weighted, weights, cells + from, cells + other, target);
      from = other;
    }
    return from;
  }

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* x,
                        BT_GLOBAL const void* guide, BT_GLOBAL const float* bias, BT_GLOBAL const float* first,
                        BT_GLOBAL const float* guiding, BT_GLOBAL const float* second, BT_GLOBAL void* y) {
    i64 plane = at.block;
    const i64 left = pop_index(plane, ceil_div(p.y.width, p.tile_width)) * p.tile_width;
    const i64 top = pop_index(plane, ceil_div(p.y.height, p.tile_height)) * p.tile_height;
    const Patch own = {top, left, min(p.tile_height, p.y.height - top), min(p.tile_width, p.y.width - left)};
    const Patch between = source_patch(p.second, own);
    const int low = int(reserved(p, between)), count = int(area(between));
    const bool guided = p.between == kSlopeBetween;
    const float shift = p.biased_channels ? bias[plane % p.biased_channels] : 0.0f;
    const ActSettings<float> act = {p.slope.value, p.gain.value, p.limit.value};
    BT_SHARED float* cells = shared.cells;
    BT_SHARED u8* regions = (BT_SHARED u8*)cells;  // 0 where clamped, 1 above zero, and 2 below

    if (guided) {
      read(at, cells + low, p.guide, guide, plane, shift, source_patch(p.guiding, between));
      const int found = filter(at, cells, low, low, p.guiding, guiding, between);
      for (int i = at.rank; i < count; i += kThreads) {
        const float value = cells[found + i];
        regions[i] = math::abs(math::leaky_relu(value, act.alpha) * act.gain) <= act.limit ? (value > 0.0f ? 1 : 2) : 0;
      }
      barrier();
    }
    read(at, cells + low, p.x, x, plane, guided ? 0.0f : shift, source_patch(p.first, between));
    const int middle = filter(at, cells, low, low, p.first, first, between);
    if (p.between != kNothingBetween) {
      for (int i = at.rank; i < count; i += kThreads) {
        const float value = cells[middle + i];
        cells[middle + i] = !guided           ? clamped_act(kActLrelu, value, act)
                            : regions[i] == 0 ? 0.0f
                                              : value * act.gain * (regions[i] == 1 ? 1.0f : act.alpha);
      }
      barrier();
    }
    const int result = filter(at, cells, low, middle, p.second, second, own), width = int(own.width);
    for (int i = at.rank; i < int(area(own)); i += kThreads)
      store_one(y, p.y.dtype, pixel_offset(p.y, plane, top + i / width, left + i % width), cells[result + i]);
  }
};

// One pass in global memory, for channels last, and for a filter that fits no tile.
struct FirDirect {
  typedef FirPassParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = kFlatThreads;

  static BT_FN void run(Place at, BT_SHARED Shared&, BT_CONSTANT Params& p, BT_GLOBAL const void* from,
                        BT_GLOBAL const float* weights, BT_GLOBAL void* to) {
    const Pixel own = own_pixel(at, p.to);
    if (own.plane >= p.to.planes) return;
    const Phase left = phase_of(p.f.x, own.x);
    Pack sums = splat(0.0f);
    for (Phase y = phase_of(p.f.y, own.y); y.tap < p.f.y.taps; y.tap += p.f.y.up, ++y.input) {
      if (u64(y.input) >= u64(p.from.height)) continue;
      for (Phase x = left; x.tap < p.f.x.taps; x.tap += p.f.x.up, ++x.input) {
        if (u64(x.input) >= u64(p.from.width)) continue;
        const float weight = fir_weight(p.f, p.weighted, weights, y.tap * p.f.x.taps + x.tap) * p.f.gain.value;
        add_scaled(sums, weight, load(from, channels_at(p.from, own, y.input, x.input)));
      }
    }
    store(to, channels_at(p.to, own, own.y, own.x), sums);
  }
};

BT_KERNEL(FirTiled)
BT_KERNEL(FirDirect)

}  // namespace gpu
}  // namespace bt
