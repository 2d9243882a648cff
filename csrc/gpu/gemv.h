// The product of gpu/gemm.h for few rows, which is bound by reading the right operand. A block owns eight columns of
// kRows rows. Each warp reads two rows of the right operand, and keeps several fetches of each in flight. The Problem
// has
//
//   static RawPack fetch_left(problem, row, k), fetch_right(problem, row, k)   zeros past the edges
//   static DType left_dtype(problem), right_dtype(problem)
//   static void finish(problem, row, column, Pack sums)                        also called past the last row
#pragma once
#include "gpu/collectives.h"
#include "gpu/memory.h"

namespace bt {
namespace gpu {

// Kernels come for one row and for four.
BT_CONST int kGemvThreads = 128, kGemvMostRows = 8;

BT_FN i64 gemv_blocks(i64 m, i64 n) { return ceil_div(m, 4) * ceil_div(n, kPack); }

template <int kRows>
struct GemvShared {
  float sums[kRows][kPack];
};

// A lane takes kRun consecutive packs at a time: one for dense rows, more where they share the cost of decoding.
template <int kRows, int kRun, typename Problem>
BT_FN void gemv(Place at, BT_SHARED GemvShared<kRows>& shared, BT_LOCAL const Problem& problem, i64 m, i64 depth) {
  const int kColumns = 2, kAhead = kRun > 1 ? kRun : 2, kSpacing = kRun > 1 ? kPack : kWarp * kPack;
  i64 flat = at.block;
  const i64 top = pop_index(flat, ceil_div(m, kRows)) * kRows, first = flat * kPack,
            column = first + warp_of(at) * kColumns;

  float sums[kRows][kColumns] = {};
  for (i64 step = lane_of(at); step * kRun * kPack < depth; step += kWarp * kAhead / kRun) {
    const i64 k = step * kRun * kPack;
    RawPack raw[kAhead][kColumns];
    BT_UNROLL
    for (int i = 0; i < kAhead * kColumns; ++i) {
      raw[i % kAhead][i / kAhead] = Problem::fetch_right(problem, column + i / kAhead, k + i % kAhead * kSpacing);
    }
    BT_UNROLL
    for (int ahead = 0; ahead < kAhead; ++ahead) {
      Pack w[kColumns];
      BT_UNROLL
      for (int c = 0; c < kColumns; ++c) w[c] = unpack(raw[ahead][c], Problem::right_dtype(problem));
      BT_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Pack v =
            unpack(Problem::fetch_left(problem, top + r, k + ahead * kSpacing), Problem::left_dtype(problem));
        BT_UNROLL
        for (int i = 0; i < kPack * kColumns; ++i)
          sums[r][i % kColumns] += v.v[i / kColumns] * w[i % kColumns].v[i / kColumns];
      }
    }
  }

  BT_UNROLL
  for (int i = 0; i < kRows * kColumns; ++i) {
    const float total = reduce_lanes<Sum>(sums[i / kColumns][i % kColumns], kWarp);
    if (lane_of(at) == 0) shared.sums[i / kColumns][warp_of(at) * kColumns + i % kColumns] = total;
  }
  barrier();
  if (at.rank >= kRows) return;
  Pack totals;
  BT_UNROLL
  for (int i = 0; i < kPack; ++i) totals.v[i] = shared.sums[at.rank][i];
  Problem::finish(problem, top + at.rank, first, totals);
}

}  // namespace gpu
}  // namespace bt
