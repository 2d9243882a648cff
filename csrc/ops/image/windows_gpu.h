// Every gradient is a gather, so none needs atomics.
#pragma once
#include "gpu/images.h"
#include "ops/image/windows.h"

namespace bt {
namespace gpu {

struct Unfold {
  typedef WindowParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = kFlatThreads;

  static BT_FN void run(Place at, BT_SHARED Shared&, BT_CONSTANT Params& p, BT_GLOBAL const void* image,
                        BT_GLOBAL void* windows) {
    const Pixel own = own_pixel(at, p.windows);
    if (own.plane >= p.windows.planes) return;
    i64 tap_y = own.y;
    const i64 o = pop_index(tap_y, p.y.count), tap_x = pop_index(tap_y, p.x.taps);
    const i64 y = source_pixel(p.y, p.border, o * p.y.stride + tap_y),
              x = source_pixel(p.x, p.border, own.x * p.x.stride + tap_x);
    Span from = channels_at(p.image, own, y, x);
    if (y < 0 || x < 0) from.count = 0;
    store_raw(windows, channels_at(p.windows, own, own.y, own.x), load_raw(image, from));
  }
};

struct Fold {
  typedef WindowParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = kFlatThreads;

  // Adds the taps that lie at one padded position.
  static BT_FN void gather(BT_CONSTANT Params& p, BT_GLOBAL const void* windows, Pixel own, i64 y, i64 x,
                           BT_LOCAL Pack& sums) {
    const Interval rows = windows_over(p.y, y), columns = windows_over(p.x, x);
    for (i64 row = rows.first; row < rows.end; ++row) {
      for (i64 column = columns.first; column < columns.end; ++column) {
        const i64 tap = (y - row * p.y.stride) * p.x.taps + x - column * p.x.stride;
        add_scaled(sums, 1.0f, load(windows, channels_at(p.windows, own, tap * p.y.count + row, column)));
      }
    }
  }

  static BT_FN void run(Place at, BT_SHARED Shared&, BT_CONSTANT Params& p, BT_GLOBAL const void* windows,
                        BT_GLOBAL void* image) {
    const Pixel own = own_pixel(at, p.image);
    if (own.plane >= p.image.planes) return;
    Pack sums = splat(0.0f);
    for (int sides = 0; sides < (p.border == kZeros ? 1 : 9); ++sides) {
      const Interval ys = positions_of_pixel(p.y, p.border, own.y, sides / 3),
                     xs = positions_of_pixel(p.x, p.border, own.x, sides % 3);
      for (i64 y = ys.first; y < ys.end; ++y) {
        for (i64 x = xs.first; x < xs.end; ++x) gather(p, windows, own, y, x, sums);
      }
    }
    store(image, channels_at(p.image, own, own.y, own.x), sums);
  }
};

struct MaxPool {
  typedef WindowParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = kFlatThreads;

  static BT_FN void run(Place at, BT_SHARED Shared&, BT_CONSTANT Params& p, BT_GLOBAL const void* image,
                        BT_GLOBAL void* windows, BT_GLOBAL i64* indices) {
    const Pixel own = own_pixel(at, p.windows);
    if (own.plane >= p.windows.planes) return;
    const Interval ys = pixels_under(p.y, own.y), xs = pixels_under(p.x, own.x);
    Pack best = splat(-math::infinity());
    int places[kPack];
    BT_UNROLL
    for (int i = 0; i < kPack; ++i) places[i] = int(ys.first * p.x.size + xs.first);
    for (i64 y = ys.first; y < ys.end; ++y) {
      for (i64 x = xs.first; x < xs.end; ++x) {
        const Pack found = load(image, channels_at(p.image, own, y, x));
        BT_UNROLL
        for (int i = 0; i < kPack; ++i) {
          const bool wins = found.v[i] > best.v[i] || found.v[i] != found.v[i];
          best.v[i] = wins ? found.v[i] : best.v[i];
          places[i] = wins ? int(y * p.x.size + x) : places[i];
        }
      }
    }
    const Span to = channels_at(p.windows, own, own.y, own.x);
    store(windows, to, best);
    BT_UNROLL
    for (int i = 0; i < kPack; ++i) {
      if (i < to.count) indices[to.first + i * to.step] = places[i];
    }
  }
};

struct MaxUnpool {
  typedef WindowParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = kFlatThreads;

  static BT_FN void run(Place at, BT_SHARED Shared&, BT_CONSTANT Params& p, BT_GLOBAL const void* windows,
                        BT_GLOBAL const i64* indices, BT_GLOBAL void* image) {
    const Pixel own = own_pixel(at, p.image);
    if (own.plane >= p.image.planes) return;
    const Interval rows = windows_over(p.y, own.y + p.y.before), columns = windows_over(p.x, own.x + p.x.before);
    Pack sums = splat(0.0f);
    for (i64 row = rows.first; row < rows.end; ++row) {
      for (i64 column = columns.first; column < columns.end; ++column) {
        const Span from = channels_at(p.windows, own, row, column);
        const Pack found = load(windows, from);
        BT_UNROLL
        for (int i = 0; i < kPack; ++i) {
          if (i < from.count && indices[from.first + i * from.step] == own.y * p.x.size + own.x)
            sums.v[i] += found.v[i];
        }
      }
    }
    store(image, channels_at(p.image, own, own.y, own.x), sums);
  }
};

BT_KERNEL(Unfold)
BT_KERNEL(Fold)
BT_KERNEL(MaxPool)
BT_KERNEL(MaxUnpool)

}  // namespace gpu
}  // namespace bt
