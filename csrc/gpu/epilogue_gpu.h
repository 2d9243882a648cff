// Finishes a product whose float32 sums ATen has written, or the splits of our own GEMM.
#pragma once
#include "gpu/epilogue.h"

namespace bt {
namespace gpu {

// y = activation(sums * scales + bias). `pre` gets the activation's argument. Only y cannot be absent.
struct EpilogueParams {
  i64 rows, columns, splits;
  Operand scales, bias, y, pre;
  Activation activation;
};

struct ProductEpilogue {
  typedef EpilogueParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = kFlatThreads;

  static BT_FN void run(Place at, BT_SHARED Shared&, BT_CONSTANT Params& p, BT_GLOBAL const float* product,
                        BT_GLOBAL const void* scales, BT_GLOBAL const void* bias, BT_GLOBAL void* y,
                        BT_GLOBAL void* pre) {
    const Cell cell = flat_cell(at, p.columns);
    if (cell.row >= p.rows) return;
    Pack sums = load_sums(product, cell, p.columns);
    for (i64 split = 1; split < p.splits; ++split) {
      const Pack more = load_sums(product, Cell{split * p.rows + cell.row, cell.column}, p.columns);
      BT_UNROLL
      for (int i = 0; i < kPack; ++i) sums.v[i] += more.v[i];
    }
    if (p.scales.dtype != kAbsent) {
      const Pack scale = load(scales, span(p.scales, 0, cell.column, p.columns));
      BT_UNROLL
      for (int i = 0; i < kPack; ++i) sums.v[i] *= scale.v[i];
    }
    store_activated(p, bias, y, pre, cell.row, cell.column, p.columns, sums);
  }
};

BT_KERNEL(ProductEpilogue)

}  // namespace gpu
}  // namespace bt
