// The GPU row engine: a team of threads per row. A wide row has a block to itself; narrow ones share warps.
#pragma once
#include "gpu/collectives.h"
#include "gpu/memory.h"

namespace bt {
namespace gpu {

// A thread takes kHeldPacks of its row, or more if a whole block is not enough for that.
BT_CONST int kRowThreads = 256, kHeldPacks = 4;

struct RowShared {
  float slots[kRowThreads / kWarp];
};

// A team has 2^this threads. Two at least share a row, so that each load takes a whole sector.
BT_FN int team_bits(i64 width) {
  const int packs = int(min(ceil_div(width, kPack), i64(kRowThreads * kHeldPacks)));
  return packs <= 1 ? 0 : bit_width(max(u32(packs - 1) / kHeldPacks, 1u));
}

BT_FN i64 row_blocks(i64 rows, i64 width) { return ceil_div(rows, kRowThreads >> team_bits(width)); }

// A kernel that gives each row one block leaves most of a GPU idle for a few long rows, as in decoding.
BT_FN bool is_worth_splitting(i64 rows, i64 width) { return rows <= 64 && width >= 16384; }

// A thread's share of a row: the packs at first, first + jump, ... below width.
struct Row {
  i64 index;
  i64 width;  // 0 for a team past the last row, which must still take part in reductions
  int first, jump, team;
  bool leader;  // one thread of each row that exists
};

BT_FN Row row_of(Place at, i64 rows, i64 width) {
  const int bits = team_bits(width), team = 1 << bits, member = at.rank & (team - 1);
  const i64 index = (at.block * kRowThreads + at.rank) >> bits;
  return {index, index < rows ? width : 0, member * kPack, team * kPack, team, index < rows && member == 0};
}

BT_FN Span span(BT_CONSTANT Operand& t, Row row, i64 column) {
  return span(t, offset(t, row.index), column, row.width);
}

// `slots` has one element per warp, and is free again on return.
template <typename Op, typename V>
BT_FN V reduce_team(Place at, BT_SHARED V* slots, int team, V v) {
  if (team < kWarp) return reduce_lanes<Op>(v, team);
  v = reduce_lanes<Op>(v, kWarp);
  if (team == kWarp) return v;
  if (lane_of(at) == 0) slots[warp_of(at)] = v;
  barrier();
  const int warps = team / kWarp;
  v = slots[(warp_of(at) & -warps) + (at.rank & (warps - 1))];
  barrier();
  BT_UNROLL
  for (int mask = 1; mask < kRowThreads / kWarp; mask *= 2) {
    if (mask < warps) v = Op::combine(v, shuffle_xor(v, mask));
  }
  return v;
}

template <typename Op>
BT_FN float reduce_row(Place at, BT_SHARED RowShared& shared, Row row, float v) {
  return reduce_team<Op>(at, shared.slots, row.team, v);
}

// A reduction down the rows: a block's warps take turns at the rows of one strip of this many columns.
BT_CONST int kStrip = kWarp * kPack, kStripWarps = kRowThreads / kWarp;

struct StripShared {
  float sums[kStripWarps][kPack][kWarp];
};

// Adds up each lane's pack across the warps, for all of them. The shared memory is free again on return.
BT_FN Pack sum_strip(Place at, BT_SHARED StripShared& shared, Pack sums) {
  BT_UNROLL
  for (int i = 0; i < kPack; ++i) shared.sums[warp_of(at)][i][lane_of(at)] = sums.v[i];
  barrier();
  sums = splat(0.0f);
  for (int warp = 0; warp < kStripWarps; ++warp) {
    BT_UNROLL
    for (int i = 0; i < kPack; ++i) sums.v[i] += shared.sums[warp][i][lane_of(at)];
  }
  barrier();
  return sums;
}

}  // namespace gpu
}  // namespace bt
