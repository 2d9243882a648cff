#pragma once
#include "gpu/epilogue.h"
#include "gpu/gemm.h"
#include "gpu/gemv.h"
#include "ops/linear/linear.h"

namespace bt {
namespace gpu {

// A call's buffers, as the Problem of the GEMV and GEMM cores.
struct LinearProblem {
  BT_CONSTANT LinearParams* p;
  BT_GLOBAL const void* x;
  BT_GLOBAL const void* weight;
  BT_GLOBAL const void* bias;
  BT_GLOBAL void* y;
  BT_GLOBAL void* pre;
  DType weight_dtype;  // a constant, where a kernel makes it one

  static BT_FN DType left_dtype(BT_LOCAL const LinearProblem& q) { return q.p->x.dtype; }
  static BT_FN DType right_dtype(BT_LOCAL const LinearProblem& q) { return q.weight_dtype; }

  static BT_FN RawPack fetch_left(BT_LOCAL const LinearProblem& q, i64 row, i64 k) {
    return load_raw(q.x, span(q.p->x, offset(q.p->x, row), k, row < q.p->rows ? q.p->depth : 0));
  }

  static BT_FN RawPack fetch_right(BT_LOCAL const LinearProblem& q, i64 row, i64 k) {
    Span from = span(q.p->weight, offset(q.p->weight, row), k, row < q.p->outputs ? q.p->depth : 0);
    from.dtype = q.weight_dtype;
    return load_raw(q.weight, from);
  }

  template <int kThreads, typename Tile>
  static BT_FN void fill_left(Place at, BT_LOCAL const LinearProblem& q, BT_SHARED Tile& tile, i64 row, i64 k) {
    fill_from_matrix<kThreads>(at, tile, q.x, q.p->x, q.p->rows, q.p->depth, row, k);
  }

  template <int kThreads, typename Tile>
  static BT_FN void fill_right(Place at, BT_LOCAL const LinearProblem& q, BT_SHARED Tile& tile, i64 column, i64 k) {
    fill_from_matrix<kThreads>(at, tile, q.weight, q.p->weight, q.p->outputs, q.p->depth, column, k);
  }

  static BT_FN void finish(BT_LOCAL const LinearProblem& q, i64 row, i64 column, Pack sums) {
    if (row < q.p->rows) store_activated(*q.p, q.bias, q.y, q.pre, row, column, q.p->outputs, sums);
  }
};

// W is the weight's type.
template <typename W, int kRows>
struct LinearFewRows {
  typedef LinearParams Params;
  typedef GemvShared<kRows> Shared;
  BT_CONST int kThreads = kGemvThreads;

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* x,
                        BT_GLOBAL const void* weight, BT_GLOBAL const void* bias, BT_GLOBAL void* y,
                        BT_GLOBAL void* pre) {
    const LinearProblem problem = {&p, x, weight, bias, y, pre, DTypeOf<W>::value};
    gemv<kRows, 1>(at, shared, problem, p.rows, p.depth);
  }
};

struct LinearTiledParams {
  LinearParams base;
  GemmShape shape;
};

// The tiles hold x's type, T: a float32 weight with half activations is rounded to theirs.
template <typename T, int kSide>
struct LinearTiled {
  typedef LinearTiledParams Params;
  typedef Gemm<T, kSide> Core;
  BT_GEMM_KERNEL(Core, T)

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* x,
                        BT_GLOBAL const void* weight, BT_GLOBAL const void* bias, BT_GLOBAL void* y,
                        BT_GLOBAL void* pre, BT_GLOBAL float* partials) {
    const LinearProblem problem = {&p.base, x, weight, bias, y, pre, p.base.weight.dtype};
    Core::run(at, shared, problem, p.shape, partials);
  }
};

BT_KERNEL_FLOATS(LinearFewRows, 1)
BT_KERNEL_FLOATS(LinearFewRows, 4)
BT_KERNEL_FLOATS(LinearTiled, 64)
BT_KERNEL_HALVES(LinearTiled, 128)

}  // namespace gpu
}  // namespace bt
