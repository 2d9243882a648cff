// An element's key is its value's rank and then its index, reversed: the best have the largest keys, and no two are
// equal.
#pragma once
#include "gpu/element.h"
#include "gpu/rows.h"
#include "ops/rows/best.h"

namespace bt {
namespace gpu {

BT_FN u64 key_of(float value, i64 index) { return u64(rank_of(value)) << 32 | u64(~u32(index)); }

BT_FN void write_best(BT_CONSTANT BestParams& p, BT_GLOBAL const void* x, BT_GLOBAL void* values,
                      BT_GLOBAL i64* indices, i64 row, i64 place, u64 key) {
  const i64 index = i64(~u32(key));
  indices[row * p.k + place] = index;
  put(values, element(p.x.dtype, row * p.k + place, p.with_values != 0),
      fetch(x, element(p.x.dtype, offset(p.x, row) + index * p.x.step, true)));
}

// For a few: each is the largest key below the one before.
BT_CONST int kFewBest = 8;

struct BestInTurn {
  typedef BestParams Params;
  BT_CONST int kThreads = kRowThreads;
  struct Shared {
    u64 slots[kThreads / kWarp];
  };

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* x,
                        BT_GLOBAL void* values, BT_GLOBAL i64* indices) {
    const Row row = row_of(at, p.rows, p.width);
    u64 most = ~u64(0);
    for (int place = 0; place < p.k; ++place) {
      u64 top = 0;
      for (i64 column = row.first; column < row.width; column += row.jump) {
        const Pack pack = load(x, span(p.x, row, column));
        BT_UNROLL
        for (int i = 0; i < kPack; ++i) {
          const u64 key = key_of(pack.v[i], column + i);
          if (column + i < row.width && key <= most) top = greater(top, key);
        }
      }
      top = row.team > kWarp ? reduce_block<Max, kThreads>(at, shared.slots, top) : reduce_lanes<Max>(top, row.team);
      if (row.leader) write_best(p, x, values, indices, row.index, place, top);
      most = top - 1;
    }
  }
};

// A block per row finds the least key of the best, a byte at a time, and then gathers and orders them.
BT_CONST int kMostBest = 1024;

struct BestByRadix {
  typedef BestParams Params;
  BT_CONST int kThreads = 256, kBins = kThreads;
  struct Shared {
    u64 keys[kMostBest], slots[kThreads / kWarp];
    u32 count[kBins], picked, rest, gathered;
  };

  // Counts by the byte at `shift` the keys that start as `prefix` does, or if `shift` is negative, gathers those from
  // it on.
  static BT_FN void sweep(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* x,
                          u64 prefix, int shift) {
    for (i64 column = at.rank * kPack; column < p.width; column += kThreads * kPack) {
      const Pack pack = load(x, span(p.x, offset(p.x, at.block), column, p.width));
      BT_UNROLL
      for (int i = 0; i < kPack; ++i) {
        const u64 key = key_of(pack.v[i], column + i);
        if (column + i >= p.width || key < prefix) continue;
        if (shift < 0) {
          shared.keys[shared_add(&shared.gathered, 1u)] = key;
        } else if ((key ^ prefix) >> shift < kBins) {
          shared_add(shared.count + kBins - 1 - int(key >> shift & 255), 1u);
        }
      }
    }
    barrier();
  }

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* x,
                        BT_GLOBAL void* values, BT_GLOBAL i64* indices) {
    u64 prefix = 0, wanted = u64(p.k);
    if (at.rank == 0) shared.gathered = 0;
    for (int shift = 56; shift >= 0 && wanted > 0; shift -= 8) {
      shared.count[at.rank] = 0;
      barrier();
      sweep(at, shared, p, x, prefix, shift);
      const u64 own = shared.count[at.rank], before = scan_block<kThreads>(at, shared.slots, own).before;
      if (before < wanted && wanted <= before + own) {
        shared.picked = u32(at.rank);
        shared.rest = wanted == before + own ? 0u : u32(wanted - before);  // a whole bin needs no finer cut
      }
      barrier();
      prefix |= u64(kBins - 1 - shared.picked) << shift;
      wanted = shared.rest;
    }
    sweep(at, shared, p, x, prefix, -1);
    for (int i = at.rank; i < p.k; i += kThreads) {
      const u64 key = shared.keys[i];
      int place = 0;
      for (int j = 0; j < p.k; ++j) place += int(shared.keys[j] > key);
      write_best(p, x, values, indices, at.block, place, key);
    }
  }
};

BT_KERNEL(BestInTurn)
BT_KERNEL(BestByRadix)

}  // namespace gpu
}  // namespace bt
