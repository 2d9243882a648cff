// An element's key is (sortable value, ~index) in 64 bits: the best have the largest keys, and no two are equal.
#pragma once
#include "gpu/element.h"
#include "gpu/rows.h"
#include "ops/indexing/top_k.h"

namespace bt {
namespace gpu {

BT_FN u64 key_of(float value, i64 index) { return u64(sortable_bits(value)) << 32 | u64(~u32(index)); }

// A long row is cut into `parts`, of which the last also takes what is left over, and each gives its k best. A second
// launch picks among those candidates, which are in order where they tie, and is given their indices as `origins`.
struct TopKPartsParams {
  TopKParams base;
  i64 parts, part_width;
  int with_origins;
};

struct TopKBuffers {
  BT_GLOBAL const void* x;
  BT_GLOBAL const i64* origins;
  BT_GLOBAL void* values;
  BT_GLOBAL i64* indices;
};

// One part of one row: the columns from begin to end. `number` counts through the rows.
struct RowPart {
  i64 number, row, begin, end;
};

BT_FN RowPart part_of(BT_CONSTANT TopKPartsParams& s, i64 number) {
  i64 row = number;
  const i64 part = pop_index(row, s.parts), begin = part * s.part_width;
  return {number, row, begin, row >= s.base.rows ? 0 : part + 1 < s.parts ? begin + s.part_width : s.base.width};
}

BT_FN Pack load_part(BT_CONSTANT TopKParams& p, BT_GLOBAL const void* x, RowPart part, i64 column) {
  return load(x, span(p.x, offset(p.x, part.row), column, part.end));
}

BT_FN void write_result(BT_CONSTANT TopKPartsParams& s, TopKBuffers b, RowPart part, i64 place, u64 key) {
  BT_CONSTANT TopKParams& p = s.base;
  const i64 index = i64(~u32(key)), to = part.number * p.k + place;
  b.indices[to] = s.with_origins ? b.origins[part.row * p.width + index] : index;
  store_raw(b.values, element(p.x.dtype, to, p.with_values != 0),
            load_raw(b.x, element(p.x.dtype, offset(p.x, part.row) + index * p.x.step, true)));
}

// For a small k: one pass for each, which finds the largest key below the one before.
BT_CONST int kMaxKByPasses = 8;

struct TopKByPasses {
  typedef TopKPartsParams Params;
  BT_CONST int kThreads = kRowThreads;
  struct Shared {
    u64 slots[kThreads / kWarp];
  };

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& s, BT_GLOBAL const void* x,
                        BT_GLOBAL const i64* origins, BT_GLOBAL void* values, BT_GLOBAL i64* indices) {
    BT_CONSTANT TopKParams& p = s.base;
    const TopKBuffers buffers = {x, origins, values, indices};
    const Row row = row_of(at, p.rows * s.parts, s.part_width);
    const RowPart part = part_of(s, row.index);
    u64 maximum = ~u64(0);
    for (int place = 0; place < p.k; ++place) {
      u64 top = 0;
      for (i64 column = part.begin + row.first; column < part.end; column += row.jump) {
        const Pack pack = load_part(p, x, part, column);
        BT_UNROLL
        for (int i = 0; i < kPack; ++i) {
          const u64 key = key_of(pack.v[i], column + i);
          if (column + i < part.end && key <= maximum) top = max(top, key);
        }
      }
      top = reduce_team<Max>(at, shared.slots, row.team, top);
      if (row.leader) write_result(s, buffers, part, place, top);
      maximum = top - 1;
    }
  }
};

// Radix select. A block per part finds the k-th largest key, a byte at a time, and then gathers and orders the keys
// from there up.
BT_CONST int kMaxKByRadix = 1024;

struct TopKByRadix {
  typedef TopKPartsParams Params;
  BT_CONST int kThreads = 256, kBins = kThreads;
  struct Shared {
    u64 keys[kMaxKByRadix], slots[kThreads / kWarp];
    u32 count[kBins], picked, rest, gathered;
  };

  // Counts by the byte at `shift` the keys that start as `prefix` does, or if `shift` is negative, gathers those from
  // it on.
  static BT_FN void sweep(Place at, BT_SHARED Shared& shared, BT_CONSTANT TopKParams& p, BT_GLOBAL const void* x,
                          RowPart part, u64 prefix, int shift) {
    for (i64 column = part.begin + at.rank * kPack; column < part.end; column += kThreads * kPack) {
      const Pack pack = load_part(p, x, part, column);
      BT_UNROLL
      for (int i = 0; i < kPack; ++i) {
        const u64 key = key_of(pack.v[i], column + i);
        if (column + i >= part.end || key < prefix) continue;
        if (shift < 0) {
          shared.keys[shared_add(&shared.gathered, 1u)] = key;
        } else if ((key ^ prefix) >> shift < kBins) {
          shared_add(shared.count + kBins - 1 - int(key >> shift & 255), 1u);
        }
      }
    }
    barrier();
  }

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& s, BT_GLOBAL const void* x,
                        BT_GLOBAL const i64* origins, BT_GLOBAL void* values, BT_GLOBAL i64* indices) {
    BT_CONSTANT TopKParams& p = s.base;
    const TopKBuffers buffers = {x, origins, values, indices};
    const RowPart part = part_of(s, at.block);
    u64 prefix = 0, wanted = u64(p.k);
    if (at.rank == 0) shared.gathered = 0;
    for (int shift = 56; shift >= 0 && wanted > 0; shift -= 8) {
      shared.count[at.rank] = 0;
      barrier();
      sweep(at, shared, p, x, part, prefix, shift);
      const u64 own = shared.count[at.rank], before = scan_block<kThreads>(at, shared.slots, own).before;
      if (before < wanted && wanted <= before + own) {
        shared.picked = u32(at.rank);
        shared.rest = wanted == before + own ? 0u : u32(wanted - before);  // a whole bin needs no finer cut
      }
      barrier();
      prefix |= u64(kBins - 1 - shared.picked) << shift;
      wanted = shared.rest;
    }
    sweep(at, shared, p, x, part, prefix, -1);
    for (int i = at.rank; i < p.k; i += kThreads) {
      const u64 key = shared.keys[i];
      int place = 0;
      for (int j = 0; j < p.k; ++j) place += int(shared.keys[j] > key);
      write_result(s, buffers, part, place, key);
    }
  }
};

BT_KERNEL(TopKByPasses)
BT_KERNEL(TopKByRadix)

}  // namespace gpu
}  // namespace bt
