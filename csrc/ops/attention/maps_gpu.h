#pragma once
#include "gpu/collectives.h"
#include "gpu/memory.h"
#include "ops/attention/maps.h"

namespace bt {
namespace gpu {

// A block takes one pack of keys, and its threads take turns at the queries: maps have few keys and many queries.
struct TokenMoments {
  typedef MomentsParams Params;
  BT_CONST int kThreads = 256;
  struct Shared {
    float sums[kThreads / kWarp][3][kPack];
  };

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* map,
                        BT_GLOBAL void* mass, BT_GLOBAL void* centroid) {
    i64 b = at.block;
    const i64 first = pop_index(b, ceil_div(p.keys, kPack)) * kPack;
    Pack sums[3] = {splat(0.0f), splat(0.0f), splat(0.0f)};
    for (i64 query = at.rank; query < p.grid_h * p.grid_w; query += kThreads) {
      const Pack values = load(map, span(p.map, offset(p.map, b, query), first, p.keys));
      i64 y = query;
      const float x = float(pop_index(y, p.grid_w));
      BT_UNROLL
      for (int i = 0; i < kPack; ++i) {
        sums[0].v[i] += values.v[i];
        sums[1].v[i] += values.v[i] * float(y);
        sums[2].v[i] += values.v[i] * x;
      }
    }
    BT_UNROLL
    for (int i = 0; i < 3 * kPack; ++i) {
      const float sum = reduce_lanes<Sum>(sums[i / kPack].v[i % kPack], kWarp);
      if (lane_of(at) == 0) shared.sums[warp_of(at)][i / kPack][i % kPack] = sum;
    }
    barrier();
    const int moment = at.rank / kPack, i = at.rank % kPack;
    if (moment >= 3 || first + i >= p.keys) return;
    float total = 0.0f, own = 0.0f;
    for (int warp = 0; warp < kThreads / kWarp; ++warp) {
      total += shared.sums[warp][0][i];
      own += shared.sums[warp][moment][i];
    }
    const i64 key = b * p.keys + first + i;
    const Span to = {moment == 0 ? key : 2 * key + moment - 1, 1, 1, p.map.dtype, 0};
    store(moment == 0 ? mass : centroid, to, splat(moment == 0 || total == 0.0f ? total : own / total));
  }
};

struct SlotMask {
  typedef SlotMaskParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = 256;

  static BT_FN void run(Place at, BT_SHARED Shared&, BT_CONSTANT Params& p, BT_GLOBAL const void* x,
                        BT_GLOBAL u8* mask) {
    const i64 i = at.block * kThreads + at.rank;
    if (i < p.count) mask[i] = load(x, Span{p.first + i * p.step, 1, 1, p.dtype, 0}).v[0] > 0.5f;
  }
};

struct CausalRows {
  typedef CausalRowParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = 256;

  static BT_FN void run(Place at, BT_SHARED Shared&, BT_CONSTANT Params& p, BT_GLOBAL const void* position,
                        BT_GLOBAL u8* mask) {
    i64 row = at.block * kThreads + at.rank;
    const i64 i = pop_index(row, p.length);
    if (row < p.rows) mask[row * p.length + i] = i <= read_index(position, p.position, row);
  }
};

BT_KERNEL(TokenMoments)
BT_KERNEL(SlotMask)
BT_KERNEL(CausalRows)

}  // namespace gpu
}  // namespace bt
