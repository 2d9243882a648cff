// The GPU GEMM core: left[m, depth] times the transpose of right[n, depth], on the matrix tile. A block owns
// 128 x 64 of the result, and each of its eight warps 32 x 32. The Problem supplies the operands and takes
// the sums:
//
//   static Raw fetch_left(problem, row, k), fetch_right(problem, row, k)   eight values; zeros past the edges
//   static DType left_dtype(problem), right_dtype(problem)
//   static void finish(problem, row, column, Pack sums)                    also called past the edges
//
// With kDepthFirst the right operand is [depth, n], and fetch_right takes (problem, k, column).
#pragma once
#include "gpu/tile.h"

namespace bt {
namespace gpu {

BT_CONST int kGemmThreads = 256, kGemmRows = 128, kGemmColumns = 64, kGemmSlab = 32;

BT_FN i64 gemm_blocks(i64 m, i64 n) { return ceil_div(m, kGemmRows) * ceil_div(n, kGemmColumns); }

template <typename T>
struct GemmShared {
  BT_CONST int kPitch = Pitch<T, kGemmSlab>::value;
  alignas(32) T left[kGemmRows * kPitch];
  alignas(32) T right[kGemmColumns * kPitch];
};

template <typename T, bool kDepthFirst>
struct RightTile {
  typedef typename Tile<T>::RightTransposed type;
};

template <typename T>
struct RightTile<T, true> {
  typedef typename Tile<T>::Right type;
};

template <typename T, bool kDepthFirst, typename Problem>
BT_FN void gemm(Place at, BT_SHARED GemmShared<T>& shared, BT_LOCAL const Problem& problem, i64 m, i64 depth) {
  typedef Tile<T> Mma;
  const int kPitch = GemmShared<T>::kPitch, kWidePitch = Pitch<T, kGemmColumns>::value;
  // Neighbouring blocks share their rows of the right operand, which is the larger one in a model.
  i64 flat = at.block;
  const i64 top = pop_index(flat, ceil_div(m, kGemmRows)) * kGemmRows, first = flat * kGemmColumns;
  const int row = at.rank / 4, k = at.rank % 4 * kPack;  // what this thread stages
  const int warp_row = warp_of(at) / 2 * 32, warp_column = warp_of(at) % 2 * 32;

  typename Mma::Sum sums[2][2];
  BT_UNROLL
  for (int i = 0; i < 4; ++i) Mma::zero(sums[i / 2][i % 2]);

  // Each iteration loads the next slab of the depth while it multiplies the one before.
  for (i64 slab = 0; slab < depth + kGemmSlab; slab += kGemmSlab) {
    const RawPack upper = Problem::fetch_left(problem, top + row, slab + k);
    const RawPack lower = Problem::fetch_left(problem, top + 64 + row, slab + k);
    const RawPack right = kDepthFirst ? Problem::fetch_right(problem, slab + at.rank / 8, first + at.rank % 8 * kPack)
                                      : Problem::fetch_right(problem, first + row, slab + k);
    for (int d = 0; d < kGemmSlab && slab > 0; d += kTile) {
      typename Mma::Left a[2];
      typename RightTile<T, kDepthFirst>::type b[2];
      BT_UNROLL
      for (int i = 0; i < 2; ++i) {
        const int column = warp_column + i * kTile;
        Mma::load(at, a[i], shared.left + (warp_row + i * kTile) * kPitch + d, kPitch);
        Mma::load(at, b[i], shared.right + (kDepthFirst ? d * kWidePitch + column : column * kPitch + d),
                  kDepthFirst ? kWidePitch : kPitch);
      }
      BT_UNROLL
      for (int i = 0; i < 4; ++i) Mma::multiply_add(sums[i / 2][i % 2], a[i / 2], b[i % 2]);
    }
    barrier();
    if (slab >= depth) break;
    stage(shared.left + row * kPitch + k, upper, Problem::left_dtype(problem));
    stage(shared.left + (64 + row) * kPitch + k, lower, Problem::left_dtype(problem));
    stage(shared.right + (kDepthFirst ? at.rank / 8 * kWidePitch + at.rank % 8 * kPack : row * kPitch + k), right,
          Problem::right_dtype(problem));
    barrier();
  }

  BT_SHARED float* scratch = (BT_SHARED float*)shared.left + warp_of(at) * kTile * kTile;
  BT_UNROLL
  for (int i = 0; i < 4; ++i) {
    Problem::finish(problem, top + warp_row + i / 2 * kTile + lane_of(at) / 2,
                    first + warp_column + i % 2 * kTile + lane_of(at) % 2 * kPack,
                    sum_to_lanes<T>(at, sums[i / 2][i % 2], scratch));
  }
}

}  // namespace gpu
}  // namespace bt
