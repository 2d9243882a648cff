// A block has a tile in shared memory. Each thread has four of its positions, a block's width apart, so that a warp
// reads neighbours and a tap is loaded once for all four.
#pragma once
#include "gpu/collectives.h"
#include "gpu/element.h"
#include "ops/audio/filtered_snake.h"
#include "ops/audio/snake.h"

namespace bt {
namespace gpu {

template <bool kBackward>
struct FilteredSnake {
  typedef FilteredParams Params;
  BT_CONST int kThreads = 256, kOwn = kFilteredSpan / kThreads, kRoom = kFilteredSpan + 3 * kMaxReach;
  struct Shared {
    float x[kRoom], grad[kBackward ? kRoom : 1], doubled[2][kRoom];
    float up[kMaxTaps], down[kMaxTaps], slots[kThreads / kWarp];
  };

  struct Sums {
    float v[kOwn];
  };

  static BT_FN void add_tap(BT_LOCAL Sums& sums, float tap, BT_SHARED const float* from) {
    BT_UNROLL
    for (int j = 0; j < kOwn; ++j) sums.v[j] += tap * from[j * kThreads];
  }

  // `in` and `doubled` start at this thread's first position.
  static BT_FN Sums spread(BT_CONSTANT SnakeFilter& filter, BT_SHARED const float* taps, BT_SHARED const float* in,
                           int reach, int parity) {
    Sums sums = {};
    for (int k = (parity + filter.shift) & 1; k < filter.taps; k += 2)
      add_tap(sums, taps[k], in + 2 * reach - ((k + filter.shift) >> 1));
    return sums;
  }

  static BT_FN Sums merge(BT_CONSTANT SnakeFilter& filter, BT_SHARED const float* taps,
                          BT_SHARED const float* doubled) {
    Sums sums = {};
    for (int k = 0; k < filter.taps; ++k)
      add_tap(sums, taps[k], doubled + ((k + filter.shift) & 1) * kRoom + ((k + filter.shift) >> 1));
    return sums;
  }

  static BT_FN void activate(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, SnakeTile s,
                             math::SnakeConstants<float> constants) {
    for (int parity = 0; parity < 2; ++parity) {
      const Sums sums = spread(p.up, shared.up, shared.x + at.rank, s.reach, parity);
      BT_UNROLL
      for (int j = 0; j < kOwn; ++j) shared.doubled[parity][at.rank + j * kThreads] = math::snake(sums.v[j], constants);
    }
    barrier();
    if (s.start > 0 && s.last == s.extent) return;
    const int past = s.last + 1 + at.rank;
    if (s.start == 0 && at.rank < 2 * s.reach)
      shared.doubled[0][at.rank] = shared.doubled[1][at.rank] = shared.doubled[0][2 * s.reach];
    if (past < s.extent) shared.doubled[0][past] = shared.doubled[1][past] = shared.doubled[1][s.last];
    barrier();
  }

  // Returns the tile's share of the parameters' gradients.
  static BT_FN math::SnakeGradients<float> backward(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p,
                                                    SnakeTile s, math::SnakeConstants<float> constants) {
    for (int parity = 0; parity < 2; ++parity) {
      const Sums sums = spread(p.down, shared.down, shared.grad + at.rank, s.reach, parity);
      BT_UNROLL
      for (int j = 0; j < kOwn; ++j) shared.doubled[parity][at.rank + j * kThreads] = sums.v[j];
    }
    if (s.start == 0 || s.last < s.extent) {
      barrier();
      if (at.rank == 0) fold_doubled<float>(s, shared.doubled[0], shared.doubled[1]);
      barrier();
    }
    float alpha = 0.0f, beta = 0.0f;
    for (int parity = 0; parity < 2; ++parity) {
      const Sums sums = spread(p.up, shared.up, shared.x + at.rank, s.reach, parity);
      BT_UNROLL
      for (int j = 0; j < kOwn; ++j) {
        const int i = at.rank + j * kThreads;
        const math::SnakeGradients<float> g =
            math::snake_gradients(float(shared.doubled[parity][i]), sums.v[j], constants);
        shared.doubled[parity][i] = g.x;
        if (i >= 2 * s.reach && i < 2 * s.reach + s.count) {
          alpha += g.alpha;
          beta += g.beta;
        }
      }
    }
    alpha = reduce_block<Sum, kThreads>(at, shared.slots, alpha);
    beta = reduce_block<Sum, kThreads>(at, shared.slots, beta);
    return math::snake_totals(alpha, beta, constants.inverse_beta, p.tied != 0);
  }

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* grad,
                        BT_GLOBAL const void* x, BT_GLOBAL const void* alpha, BT_GLOBAL const void* beta,
                        BT_GLOBAL const void* up, BT_GLOBAL const void* down, BT_GLOBAL void* out,
                        BT_GLOBAL float* partials) {
    // Neighbouring blocks have neighbouring channels, which share cache lines in a channels-last signal.
    i64 b = at.block;
    const i64 channel = pop_index(b, p.channels), tile = pop_index(b, p.tiles);
    const SnakeTile s = snake_tile(p, tile);
    BT_UNROLL
    for (int j = 0; j <= kOwn; ++j) {
      const int i = at.rank + j * kThreads;
      if (i >= kRoom) break;
      const i64 t = s.start - 3 * s.reach + i, nearest = min(max(t, i64(0)), p.length - 1);
      shared.x[i] = load_one(x, p.x.dtype, offset(p.x, b, channel) + nearest * p.x.step);
      if (kBackward)
        shared.grad[i] = load_one(grad, p.grad.dtype, offset(p.grad, b, channel) + t * p.grad.step, t == nearest);
    }
    if (at.rank < p.up.taps) shared.up[at.rank] = 2.0f * load_one(up, p.up.dtype, at.rank * p.up.step);
    if (at.rank < p.down.taps) shared.down[at.rank] = load_one(down, p.down.dtype, at.rank * p.down.step);
    const math::SnakeConstants<float> constants = math::snake_constants(
        load_one(alpha, p.alpha.dtype, channel * p.alpha.step), load_one(beta, p.beta.dtype, channel * p.beta.step));
    barrier();

    Sums results;
    if (kBackward) {
      const math::SnakeGradients<float> totals = backward(at, shared, p, s, constants);
      if (at.rank < 2) {
        partials[((at.rank * p.channels + channel) * p.batch + b) * p.tiles + tile] =
            at.rank == 0 ? totals.alpha : totals.beta;
      }
      results = merge(p.up, shared.up, shared.doubled[0] + at.rank);
      BT_UNROLL
      for (int j = 0; j < kOwn; ++j) shared.x[at.rank + j * kThreads] = results.v[j];
      barrier();
      if (at.rank == 0) fold_results<float>(s, shared.x);
      barrier();
      BT_UNROLL
      for (int j = 0; j < kOwn; ++j) results.v[j] = shared.x[s.reach + at.rank + j * kThreads];
    } else {
      activate(at, shared, p, s, constants);
      results = merge(p.down, shared.down, shared.doubled[0] + s.reach + at.rank);
    }
    BT_UNROLL
    for (int j = 0; j < kOwn; ++j) {
      const int i = at.rank + j * kThreads;
      store_one(out, p.out.dtype, offset(p.out, b, channel) + (s.start + i) * p.out.step, results.v[j], i < s.count);
    }
  }
};

BT_KERNEL(FilteredSnake<false>)
BT_KERNEL(FilteredSnake<true>)

}  // namespace gpu
}  // namespace bt
