// Products with a packed weight, on the GEMV and GEMM cores. A GPU never quantises the activations.
#pragma once
#include "gpu/gemm.h"
#include "gpu/gemv.h"
#include "ops/quant/decode.h"
#include "ops/quant/quant.h"

namespace bt {
namespace gpu {

BT_FN Pack scaled_by_row(BT_CONSTANT PackedLinearParams& p, BT_GLOBAL const void* scales, i64 row, Pack pack) {
  const float scale = load(scales, span(p.scales, 0, row, min(row + 1, i64(p.weight.rows)))).v[0];
  BT_UNROLL
  for (int i = 0; i < kPack; ++i) pack.v[i] *= scale;
  return pack;
}

// kKnown is as for load_packed.
template <bool kBackward, int kKnown>
struct PackedProblem {
  BT_CONSTANT PackedLinearParams* p;
  BT_GLOBAL const void* x;
  BT_GLOBAL const u8* weight;
  BT_GLOBAL const void* scales;
  BT_GLOBAL const void* bias;
  BT_GLOBAL void* y;

  static BT_FN bool is_int8(BT_LOCAL const PackedProblem& q) {
    return (kKnown < 0 ? int(q.p->weight.type) : kKnown) == kInt8;
  }
  static BT_FN DType left_dtype(BT_LOCAL const PackedProblem& q) { return q.p->x.dtype; }
  static BT_FN DType right_dtype(BT_LOCAL const PackedProblem&) { return kF32; }

  static BT_FN RawPack fetch_left(BT_LOCAL const PackedProblem& q, i64 row, i64 k) {
    const i64 depth = kBackward ? q.p->weight.rows : q.p->weight.columns;
    return load_raw(q.x, span(q.p->x, offset(q.p->x, row), k, row < q.p->rows ? depth : 0));
  }

  // Forward, an int8 weight enters a half tile exactly, and its scales wait for the sums.
  static BT_FN Pack weights_at(BT_LOCAL const PackedProblem& q, i64 row, i64 column) {
    const Pack pack = load_packed<kKnown>(q.p->weight, q.weight, row, column);
    if (kBackward && is_int8(q)) return scaled_by_row(*q.p, q.scales, row, pack);
    return pack;
  }

  static BT_FN RawPack fetch_right(BT_LOCAL const PackedProblem& q, i64 row, i64 column) {
    return round_to(kF32, weights_at(q, row, column));
  }

  template <int kThreads, typename Tile>
  static BT_FN void fill_left(Place at, BT_LOCAL const PackedProblem& q, BT_SHARED Tile& tile, i64 row, i64 k) {
    fill_from_matrix<kThreads>(at, tile, q.x, q.p->x, q.p->rows, kBackward ? q.p->weight.rows : q.p->weight.columns,
                               row, k);
  }

  template <QType kType, typename T, int kRows, int kColumns>
  static BT_FN void decode_group(BT_TILE tile, TileCell to, BT_GLOBAL const u8* row, i64 column) {
    // Half a group at a time where the halves share no scale, or where levels take the registers.
    const int kAtOnce = format_of(kType).scales == 2 || kType >= kIQ4_NL ? kGroupSize / 2 : kGroupSize;
    BT_ROLLED
    for (int first = 0; first < kGroupSize; first += kAtOnce) {
      BT_UNROLL
      for (int i = 0; i < kAtOnce; i += kPack) {
        const Pack pack = dequantize_pack<kType>(row, column + first + i);
        put_pack(tile, to.row, to.column + first + i, round_to(DTypeOf<T>::value, pack));
      }
    }
  }

  template <typename T, int kRows, int kColumns>
  static BT_FN void decode_packs(BT_LOCAL const PackedProblem& q, BT_TILE tile, TileCell to, i64 row, i64 column) {
    BT_ROLLED
    for (int i = 0; i < kGroupSize; i += kPack)
      put_pack(tile, to.row, to.column + i, round_to(DTypeOf<T>::value, weights_at(q, row, column + i)));
  }

  // Each thread decodes a group. The large tile has code for each type, so that a group's scales are read once.
  template <int kThreads, typename T, int kRows, int kColumns>
  static BT_FN void fill_right(Place at, BT_LOCAL const PackedProblem& q, BT_TILE tile, i64 first, i64 k) {
    const u32 group = afresh(at.rank);
    const TileCell to = {int(group * kGroupSize / kColumns), int(group * kGroupSize % kColumns)};
    const i64 row = (kBackward ? k : first) + to.row, column = ((kBackward ? first : k) + to.column) & -kGroupSize;
    if (to.row >= kRows) return;
    if (kThreads < 256) return decode_packs(q, tile, to, row, column);
    if (is_int8(q) || row >= q.p->weight.rows || column >= q.p->weight.columns) {
      const PackedProblem<kBackward, kInt8> as_int8 = {q.p, q.x, q.weight, q.scales, q.bias, q.y};
      if (is_int8(q)) return PackedProblem<kBackward, kInt8>::decode_packs(as_int8, tile, to, row, column);
      BT_UNROLL
      for (int i = 0; i < kGroupSize; i += kPack) put_pack(tile, to.row, to.column + i, RawPack{});
      return;
    }
    BT_GLOBAL const u8* blocks = q.weight + row * q.p->weight.stride;
#define BT_CASE(name) \
  case k##name: return decode_group<k##name>(tile, to, blocks, column);
    switch (q.p->weight.type) {
      BT_TUNED_TYPES(BT_CASE)
      default: return;
    }
#undef BT_CASE
  }

  static BT_FN void finish(BT_LOCAL const PackedProblem& q, i64 row, i64 column, Pack sums) {
    BT_CONSTANT PackedLinearParams& p = *q.p;
    if (row >= p.rows) return;
    const i64 width = kBackward ? p.weight.columns : p.weight.rows;
    Pack scale = splat(1.0f), shift = splat(0.0f);
    if (!kBackward && is_int8(q)) scale = load(q.scales, span(p.scales, 0, column, width));
    if (p.bias.dtype != kAbsent) shift = load(q.bias, span(p.bias, 0, column, width));
    BT_UNROLL
    for (int i = 0; i < kPack; ++i) sums.v[i] = sums.v[i] * scale.v[i] + shift.v[i];
    store(q.y, span(p.y, offset(p.y, row), column, width), sums);
  }
};

// For what few_rows_gpu.h does not take. A lane decodes a whole group, so that its scales are read once.
template <QType kType, int kRows>
struct PackedFewRows {
  typedef PackedLinearParams Params;
  typedef GemvShared<kRows> Shared;
  BT_CONST int kThreads = kGemvThreads;

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* x,
                        BT_GLOBAL const u8* weight, BT_GLOBAL const void* scales, BT_GLOBAL const void* bias,
                        BT_GLOBAL void* y) {
    const PackedProblem<false, kType> problem = {&p, x, weight, scales, bias, y};
    gemv<kRows, kType == kInt8 ? 1 : kGroupSize / kPack>(at, shared, problem, p.rows, p.weight.columns);
  }
};

struct PackedTiledParams {
  PackedLinearParams base;
  GemmShape shape;
};

// For int8 and the tuned types. The tiles hold x's type, T, and the weight is rounded to it.
template <typename T, int kSide, bool kBackward>
struct PackedTiled {
  typedef PackedTiledParams Params;
  typedef Gemm<T, kSide, kBackward> Core;
  BT_GEMM_KERNEL(Core, T)

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* x,
                        BT_GLOBAL const u8* weight, BT_GLOBAL const void* scales, BT_GLOBAL const void* bias,
                        BT_GLOBAL void* y, BT_GLOBAL float* partials) {
    const PackedProblem<kBackward, kTunedOrInt8> problem = {&p.base, x, weight, scales, bias, y};
    Core::run(at, shared, problem, p.shape, partials);
  }
};

// Writes the weight to y, for ATen's GEMM. An int8 one is multiplied by its scales if they are given.
struct ExpandWeight {
  typedef PackedLinearParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = kFlatThreads;

  static BT_FN void run(Place at, BT_SHARED Shared&, BT_CONSTANT Params& p, BT_GLOBAL const u8* weight,
                        BT_GLOBAL const void* scales, BT_GLOBAL void* y) {
    const Cell cell = flat_cell(at, p.weight.columns);
    if (cell.row >= p.weight.rows) return;
    Pack pack = load_packed<kAnyQType>(p.weight, weight, cell.row, cell.column);
    if (p.scales.dtype != kAbsent) pack = scaled_by_row(p, scales, cell.row, pack);
    store(y, span(p.y, offset(p.y, cell.row), cell.column, p.weight.columns), pack);
  }
};

}  // namespace gpu
}  // namespace bt
