// The GPU GEMM core: left[m, depth] times the transpose of right[n, depth], on fragments. The Problem supplies the
// operands, with zeros past their edges, and takes the sums:
//
//   template <int kThreads, typename Tile> static void fill_left(at, problem, tile, row, k)   as fill_tile() does
//   template <int kThreads, typename Tile> static void fill_right(at, problem, tile, column, k)
//   static void finish(problem, row, column, Pack sums)                                       only inside the result
#pragma once
#include "gpu/tile.h"

namespace bt {
namespace gpu {

BT_CONST int kSmallGemm = 64, kLargeGemm = 128;

// With several splits of the depth, each leaves its sums in a float32 [splits, m, n], for ProductEpilogue.
struct GemmShape {
  i64 m, n, depth;
  int splits;
};

BT_FN i64 gemm_blocks(GemmShape shape, int side) {
  return ceil_div(shape.m, side) * ceil_div(shape.n, side) * shape.splits;
}

// A block owns a square of the result, and each warp half its rows by 32 columns. One slab of the depth is multiplied
// while the next arrives. With kDepthFirst the right operand is [depth, n], and so are its tiles; with
// kLeftDepthFirst the left one is [depth, m].
template <typename T, int kSide, bool kDepthFirst = false, bool kLeftDepthFirst = false>
struct Gemm {
  BT_CONST int kThreads = 2 * kSide, kSlab = 128 / sizeof(T), kBands = kSide / 2 / kFragment;
  BT_CONST int kResidentBlocks = 512 / kThreads;

  struct Stage {
    Tile<T, kLeftDepthFirst ? kSlab : kSide, kLeftDepthFirst ? kSide : kSlab> left;
    Tile<T, kDepthFirst ? kSlab : kSide, kDepthFirst ? kSide : kSlab> right;
  };
  union Shared {
    Stage stages[2];
    Tile<float, kSide, kSide> out;
  };

  struct WarpSums {
    Sums f[kBands][2];
  };

  // Where the warp's share starts, in the block's square.
  static BT_FN int warp_row(Place at) { return warp_of(at) % 2 * (kSide / 2); }
  static BT_FN int warp_column(Place at) { return warp_of(at) / 2 * 2 * kFragment; }

  static BT_FN void multiply_slab(Place at, BT_SHARED Stage& stage, BT_LOCAL WarpSums& sums) {
    BT_UNROLL
    for (int k = 0; k < kSlab; k += kFragment) {
      RightFragment<T> right[2];
      BT_UNROLL
      for (int j = 0; j < 2; ++j) {
        right[j] = kDepthFirst ? load_right(at, stage.right, k, warp_column(at) + j * kFragment)
                               : load_right_transposed(at, from_row(stage.right, warp_column(at)), j * kFragment, k);
      }
      BT_UNROLL
      for (int band = 0; band < kBands; ++band) {
        const Fragment<T> left = kLeftDepthFirst
                                     ? load_left_transposed(at, stage.left, k, warp_row(at) + band * kFragment)
                                     : load_left(at, from_row(stage.left, warp_row(at)), band * kFragment, k);
        mma(at, sums.f[band][0], left, right[0]);
        mma(at, sums.f[band][1], left, right[1]);
      }
    }
  }

  // The sums for the square at (top, first), over the depth from `begin`, a whole number of slabs, up to `end`. The
  // shared memory is free again on return.
  template <typename Problem>
  static BT_FN WarpSums multiply(Place at, BT_SHARED Shared& shared, BT_LOCAL const Problem& problem, i64 top,
                                 i64 first, i64 begin, i64 end) {
    WarpSums sums = {};
    int stage = 0;
    for (i64 k = begin; k < end + kSlab; k += kSlab, stage ^= 1) {
      if (k < end) {
        Problem::template fill_left<kThreads>(at, problem, shared.stages[stage].left, top, k);
        Problem::template fill_right<kThreads>(at, problem, shared.stages[stage].right, first, k);
      }
      if (k > begin) multiply_slab(at, shared.stages[stage ^ 1], sums);
      await_tiles();
    }
    return sums;
  }

  // Puts them in shared.out, for the whole block.
  static BT_FN void share_sums(Place at, BT_SHARED Shared& shared, WarpSums sums) {
    BT_UNROLL
    for (int i = 0; i < 2 * kBands; ++i) {
      put_fragment(at, from_row(shared.out, warp_row(at)), i / 2 * kFragment, warp_column(at) + i % 2 * kFragment,
                   sums.f[i / 2][i % 2]);
    }
    barrier();
  }

  template <typename Problem>
  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_LOCAL const Problem& problem,
                        BT_CONSTANT GemmShape& shape, BT_GLOBAL float* partials) {
    // Neighbouring blocks share their rows of the right operand, which is the larger one in a model.
    u32 block = u32(at.block);
    const i64 top = i64(pop_index(block, u32(ceil_div(shape.m, kSide)))) * kSide,
              split = pop_index(block, shape.splits);
    const i64 first = i64(block) * kSide,
              share = round_up(fast_div(shape.depth + shape.splits - 1, shape.splits), kSlab);
    share_sums(at, shared,
               multiply(at, shared, problem, top, first, split * share, min((split + 1) * share, shape.depth)));
    BT_ROLLED
    for (int i = at.rank; i < kSide * kSide / kPack; i += kThreads) {
      const TileCell cell = nth_pack<kSide>(i);
      const i64 row = top + cell.row, column = first + cell.column;
      if (row >= shape.m || column >= shape.n) continue;
      const Pack pack = take_pack(shared.out, cell.row, cell.column);
      if (shape.splits == 1) {
        Problem::finish(problem, row, column, pack);
      } else {
        store(partials, Span{(split * shape.m + row) * shape.n + column, 1, shape.n - column, kF32, 1}, pack);
      }
    }
  }
};

// Fills a tile from rows `first` and on of a [rows, depth] matrix.
template <int kThreads, typename Tile>
BT_FN void fill_from_matrix(Place at, BT_SHARED Tile& tile, BT_GLOBAL const void* data, BT_CONSTANT Operand& t,
                            i64 rows, i64 depth, i64 first, i64 k) {
  fill_tile<kThreads>(at, tile, TileSource{data, &t, depth}, rows_from(t, first, rows), k);
}

// The start of a kernel on the core G.
#define BT_GEMM_KERNEL(G, T)                     \
  typedef typename G::Shared Shared;             \
  BT_CONST DType kFragments = DTypeOf<T>::value; \
  BT_CONST int kThreads = G::kThreads, kResidentBlocks = G::kResidentBlocks;

}  // namespace gpu
}  // namespace bt
