#pragma once
#include "gpu/gemm.h"
#include "gpu/reduce.h"
#include "ops/linear/linear.h"

namespace bt {
namespace gpu {

// A call's buffers, as the GEMM core's Problem.
struct LinearProblem {
  BT_CONSTANT LinearParams* p;
  BT_GLOBAL const void* x;
  BT_GLOBAL const void* weight;
  BT_GLOBAL const void* bias;
  BT_GLOBAL void* y;
  BT_GLOBAL void* pre;

  static BT_FN DType left_dtype(BT_LOCAL const LinearProblem& q) { return q.p->x.dtype; }
  static BT_FN DType right_dtype(BT_LOCAL const LinearProblem& q) { return q.p->weight.dtype; }

  static BT_FN Raw fetch_left(BT_LOCAL const LinearProblem& q, i64 row, i64 k) {
    return fetch(q.x, span(q.p->x, offset(q.p->x, row), k, row < q.p->rows ? q.p->depth : 0));
  }

  static BT_FN Raw fetch_right(BT_LOCAL const LinearProblem& q, i64 row, i64 k) {
    return fetch(q.weight, span(q.p->weight, offset(q.p->weight, row), k, row < q.p->outputs ? q.p->depth : 0));
  }

  static BT_FN void finish(BT_LOCAL const LinearProblem& q, i64 row, i64 column, Pack sums) {
    BT_CONSTANT LinearParams& p = *q.p;
    if (row >= p.rows) return;
    if (p.bias.dtype != kAbsent) {
      const Pack shift = load(q.bias, span(p.bias, 0, column, p.outputs));
      BT_UNROLL
      for (int i = 0; i < kPack; ++i) sums.v[i] += shift.v[i];
    }
    if (p.pre.dtype != kAbsent) store(q.pre, span(p.pre, offset(p.pre, row), column, p.outputs), sums);
    BT_UNROLL
    for (int i = 0; i < kPack; ++i) sums.v[i] = math::activate(p.activation, sums.v[i]);
    store(q.y, span(p.y, offset(p.y, row), column, p.outputs), sums);
  }
};

// Bound by reading the weight, of type W. A block owns eight outputs of kRows rows. Each of its warps reads
// two rows of the weight, a pack to a lane, and keeps four fetches in flight.
template <typename W, int kRows>
struct LinearFewRows {
  typedef LinearParams Params;
  BT_CONST int kThreads = 128, kColumns = 2, kAhead = 2;
  struct Shared {
    float sums[kRows][kPack];
  };

  static BT_FN i64 blocks(BT_CONSTANT Params& p) { return ceil_div(p.rows, kRows) * ceil_div(p.outputs, kPack); }

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* x,
                        BT_GLOBAL const void* weight, BT_GLOBAL const void* bias, BT_GLOBAL void* y,
                        BT_GLOBAL void* pre) {
    const LinearProblem problem = {&p, x, weight, bias, y, pre};
    i64 flat = at.block;
    const i64 top = peel(flat, ceil_div(p.rows, kRows)) * kRows, first = flat * kPack;
    const i64 column = first + warp_of(at) * kColumns;

    float sums[kRows][kColumns] = {};
    for (i64 k = lane_of(at) * kPack; k < p.depth; k += kAhead * kWarp * kPack) {
      Raw raw[kAhead][kColumns];
      BT_UNROLL
      for (int i = 0; i < kAhead * kColumns; ++i) {
        const i64 output = column + i % kColumns;
        raw[i / kColumns][i % kColumns] =
            fetch(weight, span_of<W>(p.weight, offset(p.weight, output), k + i / kColumns * kWarp * kPack,
                                     output < p.outputs ? p.depth : 0));
      }
      BT_UNROLL
      for (int ahead = 0; ahead < kAhead; ++ahead) {
        Pack w[kColumns];
        BT_UNROLL
        for (int c = 0; c < kColumns; ++c) w[c] = unpack(raw[ahead][c], DTypeOf<W>::value);
        BT_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const Pack v = unpack(LinearProblem::fetch_left(problem, top + r, k + ahead * kWarp * kPack), p.x.dtype);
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
    LinearProblem::finish(problem, top + at.rank, first, totals);
  }
};

// The tiles hold x's type, T: a float32 weight beside half activations is rounded to theirs.
template <typename T>
struct LinearTiled {
  typedef LinearParams Params;
  typedef GemmShared<T> Shared;
  BT_CONST int kThreads = kGemmThreads;

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* x,
                        BT_GLOBAL const void* weight, BT_GLOBAL const void* bias, BT_GLOBAL void* y,
                        BT_GLOBAL void* pre) {
    const LinearProblem problem = {&p, x, weight, bias, y, pre};
    gemm<T>(at, shared, problem, p.rows, p.depth);
  }
};

BT_KERNEL_FLOATS(LinearFewRows, 1)
BT_KERNEL_FLOATS(LinearFewRows, 4)
BT_KERNEL(LinearTiled<float>)
BT_KERNEL(LinearTiled<f16>)
BT_KERNEL(LinearTiled<bf16>)

}  // namespace gpu
}  // namespace bt
