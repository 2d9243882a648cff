// The products of experts. The host never learns how many pairs an expert has, so it launches for the most that there
// can be. Rows are gathered as they are loaded, and scattered as they are stored.
#pragma once
#include "ops/linear/experts.h"
#include "ops/linear/linear_gpu.h"
#include "ops/quant/products.h"

namespace bt {
namespace gpu {

// A number out of range counts as no expert.
BT_FN i64 expert_of(Place at, BT_CONSTANT Pairs& pairs, BT_GLOBAL const void* experts, i64 pair, bool reports) {
  const i64 expert = read_index(experts, pairs.dtype, pair);
  if (expert >= 0 && expert <= pairs.experts) return expert;
  if (reports) report(at, "brotensor::moe_experts: experts must be from 0 to the number of experts, got ", expert);
  return pairs.experts;
}

// The table holds the pairs, sorted by expert and else in their order; then their tokens; and then where each expert's
// start, with two more entries for the pairs that have none. A block places one expert's.
struct SortPairs {
  typedef Pairs Params;
  BT_CONST int kThreads = 256;
  struct Shared {
    u64 slots[kThreads / kWarp];
  };

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* experts,
                        BT_GLOBAL void* entries) {
    BT_GLOBAL int* table = (BT_GLOBAL int*)entries;
    // A thread has a run of pairs. It counts those of earlier experts in the upper half, and this one's in the lower.
    const i64 run = ceil_div(p.count, kThreads), first = at.rank * run, end = min(first + run, i64(p.count));
    u64 counts = 0;
    for (i64 i = first; i < end; ++i) {
      const i64 expert = expert_of(at, p, experts, i, at.block == 0);
      counts += u64(expert < at.block) << 32 | u64(expert == at.block);
    }
    const Scan<u64> scan = scan_block<kThreads>(at, shared.slots, counts);
    const int start = int(scan.total >> 32);
    if (at.rank == 0) table[2 * p.count + at.block] = start;
    if (at.rank == 0 && at.block == p.experts) table[2 * p.count + at.block + 1] = int(p.count);
    int place = start + int(u32(scan.before));
    for (i64 i = first; i < end; ++i) {
      if (expert_of(at, p, experts, i, false) != at.block) continue;
      table[place] = int(i);
      table[p.count + place++] = int(i) / int(p.choices);
    }
  }
};

// Rows of a matrix that a part of the table lists.
struct ListedRows {
  BT_GLOBAL const int* list;
  i64 stride;
  int count;
};

BT_FN ListedRows listed_rows(BT_CONSTANT Pairs& pairs, BT_CONSTANT PairRows& t, BT_GLOBAL const int* table, int first,
                             int end) {
  return {table + (t.by_token ? pairs.count : 0) + first, t.rows.stride[0], end - first};
}

BT_FN i64 row_start(ListedRows rows, int row) { return row < rows.count ? rows.list[row] * rows.stride : 0; }
BT_FN i64 distance(ListedRows rows, int row, int count) { return row_start(rows, row + count) - row_start(rows, row); }
BT_FN bool has_row(ListedRows rows, int top, int row) { return top + row < rows.count; }

// Of `floats` and `packed`, a kernel reads one. Both describe the first expert, with a row for each pair.
struct GroupedParams {
  Pairs pairs;
  PairRows x;
  ExpertStrides strides;
  i64 width;  // of the result
  LinearParams floats;
  PackedLinearParams packed;
};

struct GroupedBuffers {
  BT_GLOBAL const void* x;
  BT_GLOBAL const u8 *weight, *scales, *bias;
  BT_GLOBAL void* y;
};

BT_FN GroupedBuffers of_expert(BT_CONSTANT GroupedParams& p, GroupedBuffers all, i64 expert) {
  return {all.x, all.weight + expert * p.strides.weight, all.scales + expert * p.strides.scales,
          all.bias + expert * p.strides.bias, all.y};
}

// A kind of weight says how one expert's product is a Problem, and how a tile of the weight is filled.
template <bool kInColumns>
struct FloatExperts {
  typedef LinearProblem Problem;
  BT_CONST bool kDepthFirst = kInColumns;

  static BT_FN Problem problem(BT_CONSTANT GroupedParams& p, GroupedBuffers in) {
    return {&p.floats, in.x, in.weight, in.bias, in.y, in.y, p.floats.weight.dtype};
  }

  // With kInColumns, the host describes the weight as [in, out].
  template <int kThreads, typename Tile>
  static BT_FN void fill(Place at, BT_LOCAL const Problem& q, BT_SHARED Tile& tile, i64 column, i64 k) {
    if (!kInColumns) return Problem::template fill_right<kThreads>(at, q, tile, column, k);
    fill_from_matrix<kThreads>(at, tile, q.weight, q.p->weight, q.p->depth, q.p->outputs, k, column);
  }
};

template <bool kTransposed, int kKnown>
struct PackedExperts {
  typedef PackedProblem<kTransposed, kKnown> Problem;
  BT_CONST bool kDepthFirst = kTransposed;

  static BT_FN Problem problem(BT_CONSTANT GroupedParams& p, GroupedBuffers in) {
    return {&p.packed, in.x, in.weight, in.scales, in.bias, in.y};
  }

  template <int kThreads, typename Tile>
  static BT_FN void fill(Place at, BT_LOCAL const Problem& q, BT_SHARED Tile& tile, i64 column, i64 k) {
    Problem::template fill_right<kThreads>(at, q, tile, column, k);
  }
};

BT_FN void store_zeros(BT_CONSTANT GroupedParams& p, BT_GLOBAL void* y, i64 pair, i64 column) {
  store(y, span(p.floats.y, offset(p.floats.y, pair), column, p.width), splat(0.0f));
}

// For few tokens, with no sorting: a block has eight columns of one pair. The pairs of the same columns are neighbours,
// so those that share an expert find it in the cache.
template <typename Kind>
struct PairProblem {
  typedef typename Kind::Problem Inner;
  Inner inner;
  i64 row, pair;

  static BT_FN DType left_dtype(BT_LOCAL const PairProblem& q) { return Inner::left_dtype(q.inner); }
  static BT_FN DType right_dtype(BT_LOCAL const PairProblem& q) { return Inner::right_dtype(q.inner); }
  static BT_FN RawPack fetch_left(BT_LOCAL const PairProblem& q, i64, i64 k) {
    return Inner::fetch_left(q.inner, q.row, k);
  }
  static BT_FN RawPack fetch_right(BT_LOCAL const PairProblem& q, i64 row, i64 k) {
    return Inner::fetch_right(q.inner, row, k);
  }
  static BT_FN void finish(BT_LOCAL const PairProblem& q, i64, i64 column, Pack sums) {
    Inner::finish(q.inner, q.pair, column, sums);
  }
};

// kKnown is as for load_packed, or kFloatWeight.
BT_CONST int kFloatWeight = -3;

template <int kKnown>
struct KindOf {
  typedef PackedExperts<false, kKnown> type;
};
template <>
struct KindOf<kFloatWeight> {
  typedef FloatExperts<false> type;
};

template <int kKnown>
struct GroupedFewRows {
  typedef GroupedParams Params;
  typedef GemvShared<1> Shared;
  typedef typename KindOf<kKnown>::type Kind;
  BT_CONST int kThreads = kGemvThreads;

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* experts,
                        BT_GLOBAL const void* x, BT_GLOBAL const u8* weight, BT_GLOBAL const u8* scales,
                        BT_GLOBAL const u8* bias, BT_GLOBAL void* y) {
    const i64 pair = pop_index(at.block, p.pairs.count);
    const i64 expert = expert_of(at, p.pairs, experts, pair, at.block + at.rank == 0);
    if (expert == p.pairs.experts) {
      if (at.rank == 0) store_zeros(p, y, pair, at.block * kPack);
      return;
    }
    const PairProblem<Kind> problem = {
        Kind::problem(p, of_expert(p, GroupedBuffers{x, weight, scales, bias, y}, expert)),
        p.x.by_token ? fast_div(pair, p.pairs.choices) : pair, pair};
    gemv<1, kKnown >= 0 && kKnown != kInt8 ? kGroupSize / kPack : 1>(at, shared, problem, 1, p.x.width);
  }
};

// Expert e's tiles of rows have the slots from start[e] / side + e on, so no two experts have the same.
BT_FN i64 tile_slots(BT_CONSTANT Pairs& pairs, int side) { return pairs.count / side + pairs.experts + 1; }

template <typename Kind>
struct TileProblem {
  typename Kind::Problem inner;
  TileSource x;
  ListedRows rows;

  template <int kThreads, typename Tile>
  static BT_FN void fill_left(Place at, BT_LOCAL const TileProblem& q, BT_SHARED Tile& tile, i64, i64 k) {
    fill_tile<kThreads>(at, tile, q.x, q.rows, k);
  }

  template <int kThreads, typename Tile>
  static BT_FN void fill_right(Place at, BT_LOCAL const TileProblem& q, BT_SHARED Tile& tile, i64 column, i64 k) {
    Kind::template fill<kThreads>(at, q.inner, tile, column, k);
  }
};

template <typename T, int kSide, typename Kind>
struct GroupedTiled {
  typedef GroupedParams Params;
  typedef Gemm<T, kSide, Kind::kDepthFirst> Core;
  BT_GEMM_KERNEL(Core, T)

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* entries,
                        BT_GLOBAL const void* x, BT_GLOBAL const u8* weight, BT_GLOBAL const u8* scales,
                        BT_GLOBAL const u8* bias, BT_GLOBAL void* y) {
    BT_GLOBAL const int* table = (BT_GLOBAL const int*)entries;
    u32 block = u32(at.block);
    const int slot = int(pop_index(block, u32(tile_slots(p.pairs, kSide))));
    BT_GLOBAL const int* starts = table + 2 * p.pairs.count;
    int expert = 0;
    for (int high = int(p.pairs.experts) + 1; high - expert > 1;) {
      const int middle = (expert + high) / 2;
      if (starts[middle] / kSide + middle <= slot) {
        expert = middle;
      } else {
        high = middle;
      }
    }
    const int top = starts[expert] + (slot - expert - starts[expert] / kSide) * kSide, end = starts[expert + 1];
    if (top >= end) return;

    const bool is_chosen = expert < p.pairs.experts;
    const TileProblem<Kind> problem = {
        Kind::problem(p, of_expert(p, GroupedBuffers{x, weight, scales, bias, y}, expert)),
        TileSource{x, &p.x.rows, p.x.width}, listed_rows(p.pairs, p.x, table, top, end)};
    const i64 first = i64(block) * kSide;
    Core::share_sums(at, shared, Core::multiply(at, shared, problem, 0, first, 0, is_chosen ? p.x.width : 0));
    BT_ROLLED
    for (int i = at.rank; i < kSide * kSide / kPack; i += kThreads) {
      const TileCell cell = nth_pack<kSide>(i);
      if (top + cell.row >= end || first + cell.column >= p.width) continue;
      const i64 pair = table[top + cell.row];
      if (is_chosen) {
        Kind::Problem::finish(problem.inner, pair, first + cell.column, take_pack(shared.out, cell.row, cell.column));
      } else {
        store_zeros(p, y, pair, first + cell.column);
      }
    }
  }
};

// An expert's pairs are the depth.
struct OuterProblem {
  BT_CONSTANT GroupedOuterParams* p;
  BT_GLOBAL const int* table;
  BT_GLOBAL const void *a, *b;
  int first, end;

  template <int kThreads, typename Tile>
  static BT_FN void fill_left(Place at, BT_LOCAL const OuterProblem& q, BT_SHARED Tile& tile, i64 row, i64 k) {
    fill_tile<kThreads>(at, tile, TileSource{q.a, &q.p->a.rows, q.p->a.width},
                        listed_rows(q.p->pairs, q.p->a, q.table, q.first + int(k), q.end), row);
  }

  template <int kThreads, typename Tile>
  static BT_FN void fill_right(Place at, BT_LOCAL const OuterProblem& q, BT_SHARED Tile& tile, i64 column, i64 k) {
    fill_tile<kThreads>(at, tile, TileSource{q.b, &q.p->b.rows, q.p->b.width},
                        listed_rows(q.p->pairs, q.p->b, q.table, q.first + int(k), q.end), column);
  }
};

template <typename T, int kSide>
struct GroupedOuter {
  typedef GroupedOuterParams Params;
  typedef Gemm<T, kSide, true, true> Core;
  BT_GEMM_KERNEL(Core, T)

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* entries,
                        BT_GLOBAL const void* a, BT_GLOBAL const void* b, BT_GLOBAL void* y) {
    BT_GLOBAL const int* table = (BT_GLOBAL const int*)entries;
    u32 expert = u32(at.block);
    const i64 first = i64(pop_index(expert, u32(ceil_div(p.b.width, kSide)))) * kSide;
    const i64 top = i64(pop_index(expert, u32(ceil_div(p.a.width, kSide)))) * kSide;
    BT_GLOBAL const int* starts = table + 2 * p.pairs.count;
    const OuterProblem problem = {&p, table, a, b, starts[expert], starts[expert + 1]};
    Core::share_sums(at, shared, Core::multiply(at, shared, problem, top, first, 0, problem.end - problem.first));
    BT_ROLLED
    for (int i = at.rank; i < kSide * kSide / kPack; i += kThreads) {
      const TileCell cell = nth_pack<kSide>(i);
      const i64 row = top + cell.row, column = first + cell.column;
      if (row >= p.a.width) continue;
      store(y, Span{(expert * p.a.width + row) * p.b.width + column, 1, p.b.width - column, p.dtype, 1},
            take_pack(shared.out, cell.row, cell.column));
    }
  }
};

typedef FloatExperts<false> ExpertRows;
typedef FloatExperts<true> ExpertColumns;
typedef PackedExperts<false, kAnyQType> AnyExperts;
typedef PackedExperts<true, kAnyQType> TransposedExperts;
typedef PackedExperts<false, kTunedOrInt8> TunedExperts;

BT_KERNEL(SortPairs)
#define BT_FOR_EXPERTS(name) BT_KERNEL(GroupedFewRows<k##name>)
BT_TUNED_TYPES(BT_FOR_EXPERTS)
BT_FOR_EXPERTS(Int8)
BT_FOR_EXPERTS(FloatWeight)
BT_KERNEL_FLOATS(GroupedTiled, 64, ExpertRows)
BT_KERNEL_FLOATS(GroupedTiled, 64, ExpertColumns)
BT_KERNEL_FLOATS(GroupedTiled, 64, AnyExperts)
BT_KERNEL_FLOATS(GroupedTiled, 64, TransposedExperts)
BT_KERNEL_HALVES(GroupedTiled, 128, ExpertRows)
BT_KERNEL_HALVES(GroupedTiled, 128, ExpertColumns)
BT_KERNEL_HALVES(GroupedTiled, 128, TunedExperts)
BT_KERNEL_FLOATS(GroupedOuter, 64)
BT_KERNEL_HALVES(GroupedOuter, 128)

}  // namespace gpu
}  // namespace bt
