// The GPU row engine: a team of threads per row. A wide row has a block to itself; narrow ones share warps.
#pragma once
#include "gpu/collectives.h"
#include "gpu/memory.h"

namespace bt {
namespace gpu {

BT_CONST int kRowThreads = 256;

struct RowShared {
  float slots[kRowThreads / kWarp];
};

BT_FN int team_for(i64 width) { return width > 4 * kWarp * kPack ? kRowThreads : lanes_for(ceil_div(width, kPack)); }

BT_FN i64 row_blocks(i64 rows, i64 width) { return ceil_div(rows, kRowThreads / team_for(width)); }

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
  const int team = team_for(width), member = at.rank & (team - 1);
  const i64 index = at.block * (kRowThreads / team) + at.rank / team;
  return {index, index < rows ? width : 0, member * kPack, team * kPack, team, index < rows && member == 0};
}

BT_FN Span span(BT_CONSTANT Operand& t, Row row, i64 column) {
  return span(t, offset(t, row.index), column, row.width);
}

template <typename Op>
BT_FN float reduce_row(Place at, BT_SHARED RowShared& shared, Row row, float v) {
  return row.team > kWarp ? reduce_block<Op, kRowThreads>(at, shared.slots, v) : reduce_lanes<Op>(v, row.team);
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
