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

template <bool kBackward>
struct PackedProblem {
  BT_CONSTANT PackedLinearParams* p;
  BT_GLOBAL const void* x;
  BT_GLOBAL const u8* weight;
  BT_GLOBAL const void* scales;
  BT_GLOBAL const void* bias;
  BT_GLOBAL void* y;
  QType type;  // a constant, where a kernel makes it one

  static BT_FN DType left_dtype(BT_LOCAL const PackedProblem& q) { return q.p->x.dtype; }
  static BT_FN DType right_dtype(BT_LOCAL const PackedProblem&) { return kF32; }

  static BT_FN RawPack fetch_left(BT_LOCAL const PackedProblem& q, i64 row, i64 k) {
    const i64 depth = kBackward ? q.p->weight.rows : q.p->weight.columns;
    return load_raw(q.x, span(q.p->x, offset(q.p->x, row), k, row < q.p->rows ? depth : 0));
  }

  // Forward, an int8 weight enters a half tile exactly, and its scales wait for the sums.
  static BT_FN RawPack fetch_right(BT_LOCAL const PackedProblem& q, i64 row, i64 column) {
    Pack pack = load_packed(q.type, q.p->weight, q.weight, row, column);
    if (kBackward && q.type == kInt8) pack = scaled_by_row(*q.p, q.scales, row, pack);
    return round_to(kF32, pack);
  }

  static BT_FN void finish(BT_LOCAL const PackedProblem& q, i64 row, i64 column, Pack sums) {
    BT_CONSTANT PackedLinearParams& p = *q.p;
    if (row >= p.rows) return;
    const i64 width = kBackward ? p.weight.columns : p.weight.rows;
    Pack scale = splat(1.0f), shift = splat(0.0f);
    if (!kBackward && q.type == kInt8) scale = load(q.scales, span(p.scales, 0, column, width));
    if (p.bias.dtype != kAbsent) shift = load(q.bias, span(p.bias, 0, column, width));
    BT_UNROLL
    for (int i = 0; i < kPack; ++i) sums.v[i] = sums.v[i] * scale.v[i] + shift.v[i];
    store(q.y, span(p.y, offset(p.y, row), column, width), sums);
  }
};

// A lane decodes a whole group, so that its scales are read once.
template <QType kType, int kRows>
struct PackedFewRows {
  typedef PackedLinearParams Params;
  typedef GemvShared<kRows> Shared;
  BT_CONST int kThreads = kGemvThreads;

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* x,
                        BT_GLOBAL const u8* weight, BT_GLOBAL const void* scales, BT_GLOBAL const void* bias,
                        BT_GLOBAL void* y) {
    const PackedProblem<false> problem = {&p, x, weight, scales, bias, y, kType};
    gemv<kRows, kType == kInt8 ? 1 : kGroupSize / kPack>(at, shared, problem, p.rows, p.weight.columns);
  }
};

// The tiles hold x's type, T, and the weight is rounded to it.
template <typename T, bool kBackward>
struct PackedTiled {
  typedef PackedLinearParams Params;
  typedef GemmShared<T> Shared;
  BT_CONST int kThreads = kGemmThreads;

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* x,
                        BT_GLOBAL const u8* weight, BT_GLOBAL const void* scales, BT_GLOBAL const void* bias,
                        BT_GLOBAL void* y) {
    const PackedProblem<kBackward> problem = {&p, x, weight, scales, bias, y, p.weight.type};
    gemm<T, kBackward>(at, shared, problem, p.rows, kBackward ? p.weight.rows : p.weight.columns);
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
    Pack pack = load_packed(p.weight.type, p.weight, weight, cell.row, cell.column);
    if (p.scales.dtype != kAbsent) pack = scaled_by_row(p, scales, cell.row, pack);
    store(y, span(p.y, offset(p.y, cell.row), cell.column, p.weight.columns), pack);
  }
};

#define BT_PACKED_KERNELS(kType)     \
  BT_KERNEL(PackedFewRows<kType, 1>) \
  BT_KERNEL(PackedFewRows<kType, 4>)
BT_PACKED_KERNELS(kQ4_0)
BT_PACKED_KERNELS(kQ4_1)
BT_PACKED_KERNELS(kQ5_0)
BT_PACKED_KERNELS(kQ5_1)
BT_PACKED_KERNELS(kQ8_0)
BT_PACKED_KERNELS(kQ4_K)
BT_PACKED_KERNELS(kQ5_K)
BT_PACKED_KERNELS(kQ6_K)
BT_PACKED_KERNELS(kInt8)
BT_KERNEL_FLOATS(PackedTiled, false)
BT_KERNEL_FLOATS(PackedTiled, true)
BT_KERNEL(ExpandWeight)

}  // namespace gpu
}  // namespace bt
