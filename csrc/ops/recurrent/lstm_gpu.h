// One product projects all the inputs. Then each step is one launch: a product of the GEMM cores, whose epilogue is the
// cell. Metal has no barrier across blocks, so steps cannot share a launch.
#pragma once
#include "gpu/element.h"
#include "gpu/epilogue.h"
#include "gpu/gemm.h"
#include "gpu/gemv.h"
#include "ops/recurrent/lstm.h"

namespace bt {
namespace gpu {

enum LstmPhase : int { kProject, kForwardStep, kBackwardStep };

// The product is left[rows, depth] by the transpose of right[columns, depth].
//
//   phase      left                           right    `gates` gets
//   kProject   x                              w_ih     the sums of every step, with the bias
//   kForwardStep   the hidden state               w_hh     the step's activated gates, if they are kept
//   kBackwardStep   `gates` of the following step  w_hh^T   the gradients of the step's gates
struct LstmStepParams {
  LstmParams base;
  LstmPhase phase;
  i64 t, rows, columns, depth, left_first;
  Operand left, right;
  GemmShape shape;  // the same sizes, for the GEMM core
};

// The rows of w_hh from a column of the forward product on, which is a multiple of four.
struct GateRows {
  i64 first, stride, size;
  int count;
};

BT_FN i64 row_start(GateRows rows, int i) { return ((i & 3) * rows.size + rows.first + (i >> 2)) * rows.stride; }
BT_FN i64 distance(GateRows rows, int, int count) { return count / kGates * rows.stride; }
BT_FN bool has_row(GateRows rows, int top, int i) { return top + i < rows.count; }

struct LstmProblem {
  BT_CONSTANT LstmStepParams* p;
  BT_GLOBAL const void *left, *right, *addend;  // the bias, or y's gradient
  BT_GLOBAL const float *kept_gates, *kept_cells, *first_cell;
  BT_GLOBAL float *gates, *cells, *hidden, *cell;
  BT_GLOBAL void* y;

  static BT_FN DType left_dtype(BT_LOCAL const LstmProblem& q) { return q.p->left.dtype; }
  static BT_FN DType right_dtype(BT_LOCAL const LstmProblem& q) { return q.p->right.dtype; }

  static BT_FN RawPack fetch_left(BT_LOCAL const LstmProblem& q, i64 row, i64 k) {
    BT_CONSTANT LstmStepParams& p = *q.p;
    return load_raw(q.left, span(p.left, offset(p.left, p.left_first + row), k, row < p.rows ? p.depth : 0));
  }

  // Going forward, neighbouring columns are the gates of a unit, so that a pack of sums finishes two units.
  static BT_FN RawPack fetch_right(BT_LOCAL const LstmProblem& q, i64 column, i64 k) {
    BT_CONSTANT LstmStepParams& p = *q.p;
    const i64 row = p.phase == kForwardStep ? (column & 3) * p.base.size + (column >> 2) : column;
    return load_raw(q.right, span(p.right, offset(p.right, row), k, column < p.columns ? p.depth : 0));
  }

  template <int kThreads, typename Tile>
  static BT_FN void fill_left(Place at, BT_LOCAL const LstmProblem& q, BT_SHARED Tile& tile, i64 row, i64 k) {
    BT_CONSTANT LstmStepParams& p = *q.p;
    fill_from_matrix<kThreads>(at, tile, q.left, p.left, p.left_first + p.rows, p.depth, p.left_first + row, k);
  }

  template <int kThreads, typename Tile>
  static BT_FN void fill_right(Place at, BT_LOCAL const LstmProblem& q, BT_SHARED Tile& tile, i64 column, i64 k) {
    BT_CONSTANT LstmStepParams& p = *q.p;
    if (p.phase != kForwardStep)
      return fill_from_matrix<kThreads>(at, tile, q.right, p.right, p.columns, p.depth, column, k);
    const GateRows rows = {column / kGates, p.right.stride[0], p.base.size, int(p.columns - column)};
    fill_tile<kThreads>(at, tile, TileSource{q.right, &p.right, p.depth}, rows, k);
  }

  static BT_FN void project(BT_LOCAL const LstmProblem& q, i64 row, i64 column, Pack sums) {
    const i64 width = q.p->columns;
    const Span from = {column, 1, width - column, kF32, 1}, to = {row * width + column, 1, width - column, kF32, 1};
    const Pack bias = load(q.addend, from);
    BT_UNROLL
    for (int i = 0; i < kPack; ++i) sums.v[i] += bias.v[i];
    store(q.gates, to, sums);
  }

  static BT_FN void forward_step(BT_LOCAL const LstmProblem& q, i64 row, i64 column, Pack sums) {
    BT_CONSTANT LstmParams& p = q.p->base;
    const i64 token = q.p->t * p.batch + row;
    BT_UNROLL
    for (int pair = 0; pair < kPack / kGates; ++pair) {
      const i64 unit = (column >> 2) + pair;
      if (unit >= p.size) break;
      BT_GLOBAL float* stored = q.gates + token * kGates * p.size + unit;
      float gate[kGates], cell = q.cell[row * p.size + unit];
      BT_UNROLL
      for (int i = 0; i < kGates; ++i) gate[i] = stored[i * p.size] + sums.v[pair * kGates + i];
      const float hidden = lstm_cell(gate, cell);
      q.cell[row * p.size + unit] = cell;
      q.hidden[row * p.size + unit] = hidden;
      store_one(q.y, p.y.dtype, token * p.size + unit, hidden);
      if (!p.keep) continue;
      q.cells[token * p.size + unit] = cell;
      BT_UNROLL
      for (int i = 0; i < kGates; ++i) stored[i * p.size] = gate[i];
    }
  }

  // Step -1 only finds the gradient of the first hidden state.
  static BT_FN void backward_step(BT_LOCAL const LstmProblem& q, i64 row, i64 column, Pack sums) {
    BT_CONSTANT LstmParams& p = q.p->base;
    const i64 t = q.p->t, token = t * p.batch + row;
    const Pack grad_output =
        load(q.addend, span(p.y, offset(p.y, token), column, t >= 0 && p.y.dtype != kAbsent ? p.size : 0));
    BT_UNROLL
    for (int j = 0; j < kPack; ++j) {
      const i64 unit = column + j, own = row * p.size + unit, first = token * kGates * p.size + unit;
      if (unit >= p.size) break;
      const float grad_hidden = sums.v[j] + grad_output.v[j] + (t + 1 == p.length ? q.hidden[own] : 0.0f);
      if (t < 0) {
        q.hidden[own] = grad_hidden;
        continue;
      }
      float gate[kGates], grad_cell = q.cell[own];
      BT_UNROLL
      for (int i = 0; i < kGates; ++i) gate[i] = q.kept_gates[first + i * p.size];
      const float before = t > 0 ? q.kept_cells[(token - p.batch) * p.size + unit] : q.first_cell[own];
      lstm_cell_backward(gate, before, float(q.kept_cells[token * p.size + unit]), grad_hidden, grad_cell);
      q.cell[own] = grad_cell;
      BT_UNROLL
      for (int i = 0; i < kGates; ++i) q.gates[first + i * p.size] = gate[i];
    }
  }

  static BT_FN void finish(BT_LOCAL const LstmProblem& q, i64 row, i64 column, Pack sums) {
    if (row >= q.p->rows) return;
    if (q.p->phase == kProject) return project(q, row, column, sums);
    if (q.p->phase == kForwardStep) {
      forward_step(q, row, column, sums);
    } else {
      backward_step(q, row, column, sums);
    }
  }
};

// A step's product is too small to fill a GPU with tiles, so it streams up to this many rows.
BT_CONST int kLstmMostStreamedRows = 32;

template <int kRows>
struct LstmStreamed {
  typedef GemvShared<kRows> Shared;
  BT_CONST DType kFragments = kAbsent;
  BT_CONST int kThreads = kGemvThreads;
  static BT_FN void multiply(Place at, BT_SHARED Shared& shared, BT_LOCAL const LstmProblem& q) {
    gemv<kRows, 1>(at, shared, q, q.p->rows, q.p->depth);
  }
};

// The tiles hold the activations' type.
template <typename T>
struct LstmTiled {
  typedef Gemm<T, kSmallGemm> Core;
  BT_GEMM_KERNEL(Core, T)
  static BT_FN void multiply(Place at, BT_SHARED Shared& shared, BT_LOCAL const LstmProblem& q) {
    Core::run(at, shared, q, q.p->shape, nullptr);
  }
};

// ATen has made the product, and `left` is its float32 sums.
struct LstmFromSums {
  typedef NoShared Shared;
  BT_CONST DType kFragments = kAbsent;
  BT_CONST int kThreads = kFlatThreads;
  static BT_FN void multiply(Place at, BT_SHARED Shared&, BT_LOCAL const LstmProblem& q) {
    const Cell cell = flat_cell(at, q.p->columns);
    if (cell.row >= q.p->rows) return;
    LstmProblem::finish(q, cell.row, cell.column, load_sums((BT_GLOBAL const float*)q.left, cell, q.p->columns));
  }
};

template <typename Engine>
struct LstmStep {
  typedef LstmStepParams Params;
  typedef typename Engine::Shared Shared;
  BT_CONST DType kFragments = Engine::kFragments;
  BT_CONST int kThreads = Engine::kThreads;

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* left,
                        BT_GLOBAL const void* right, BT_GLOBAL const void* addend, BT_GLOBAL const float* kept_gates,
                        BT_GLOBAL const float* kept_cells, BT_GLOBAL const float* first_cell, BT_GLOBAL float* gates,
                        BT_GLOBAL float* cells, BT_GLOBAL float* hidden, BT_GLOBAL float* cell, BT_GLOBAL void* y) {
    const LstmProblem problem = {&p,         left,  right, addend, kept_gates, kept_cells,
                                 first_cell, gates, cells, hidden, cell,       y};
    Engine::multiply(at, shared, problem);
  }
};

BT_KERNEL(LstmStep<LstmStreamed<1>>)
BT_KERNEL(LstmStep<LstmStreamed<4>>)
BT_KERNEL(LstmStep<LstmTiled<float>>)
BT_KERNEL(LstmStep<LstmTiled<f16>>)
BT_KERNEL(LstmStep<LstmTiled<bf16>>)
BT_KERNEL(LstmStep<LstmFromSums>)

}  // namespace gpu
}  // namespace bt
