#pragma once
#include "gpu/dense.h"
#include "ops/norm/rms_norm.h"

namespace bt {
namespace gpu {

BT_FN Pack load_gains(BT_GLOBAL const void* weight, BT_CONSTANT Operand& t, float shift, i64 column, i64 width) {
  if (t.dtype == kAbsent) return splat(1.0f);
  Pack gains = load(weight, span(t, 0, column, width));
  BT_UNROLL
  for (int i = 0; i < kPack; ++i) gains.v[i] += shift;
  return gains;
}

// Two passes over a row; the second finds it in cache.
struct RmsNorm {
  typedef RmsNormParams Params;
  typedef RowShared Shared;
  BT_CONST int kThreads = kRowThreads;

  static BT_FN Pack load_sum(BT_CONSTANT Params& p, BT_GLOBAL const void* x, BT_GLOBAL const void* residual, Row row,
                             i64 column) {
    const RawPack raw = load_raw(x, span(p.x, row, column));
    if (p.residual.dtype == kAbsent) return unpack(raw, p.x.dtype);
    const Pack other = load(residual, span(p.residual, row, column));
    Pack sum = unpack(raw, p.x.dtype);
    BT_UNROLL
    for (int i = 0; i < kPack; ++i) sum.v[i] += other.v[i];
    return sum;
  }

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* x,
                        BT_GLOBAL const void* residual, BT_GLOBAL const void* weight, BT_GLOBAL void* y,
                        BT_GLOBAL void* sum, BT_GLOBAL float* rstds) {
    const Row row = row_of(at, p.rows, p.width);
    float squares = 0.0f;
    for (i64 column = row.first; column < row.width; column += row.jump) {
      const Pack v = load_sum(p, x, residual, row, column);
      if (p.sum.dtype != kAbsent) store(sum, span(p.sum, row, column), v);
      BT_UNROLL
      for (int i = 0; i < kPack; ++i) squares += v.v[i] * v.v[i];
    }
    const float rstd = math::rsqrt(reduce_row<Sum>(at, shared, row, squares) / float(p.divisor) + p.eps.value);
    if (p.keep_rstd && row.leader) rstds[row.index] = rstd;

    for (i64 column = row.first; column < row.width; column += row.jump) {
      Pack v = load_sum(p, x, residual, row, column);
      const Pack gains = load_gains(weight, p.weight, p.weight_offset.value, column, p.width);
      BT_UNROLL
      for (int i = 0; i < kPack; ++i) v.v[i] = v.v[i] * rstd * gains.v[i];
      store(y, span(p.y, row, column), v);
    }
  }
};

struct RmsNormBackward {
  typedef RmsNormBackwardParams Params;
  typedef RowShared Shared;
  BT_CONST int kThreads = kRowThreads;

  struct Terms {
    Pack h, n;
  };

  static BT_FN Terms load_terms(BT_CONSTANT Params& p, BT_GLOBAL const void* grad, BT_GLOBAL const void* x,
                                BT_GLOBAL const void* weight, float rstd, Row row, i64 column) {
    const RawPack raw_grad = load_raw(grad, span(p.grad, row, column)), raw_x = load_raw(x, span(p.x, row, column));
    const Pack gains = load_gains(weight, p.weight, p.weight_offset.value, column, p.width);
    Terms terms = {unpack(raw_grad, p.grad.dtype), unpack(raw_x, p.x.dtype)};
    BT_UNROLL
    for (int i = 0; i < kPack; ++i) {
      terms.h.v[i] *= gains.v[i];
      terms.n.v[i] *= rstd;
    }
    return terms;
  }

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* grad,
                        BT_GLOBAL const void* grad_sum, BT_GLOBAL const void* x, BT_GLOBAL const void* weight,
                        BT_GLOBAL const float* rstds, BT_GLOBAL void* grad_x) {
    const Row row = row_of(at, p.rows, p.width);
    const float rstd = row.width > 0 ? rstds[row.index] : 0.0f;
    float dot = 0.0f;
    for (i64 column = row.first; column < row.width; column += row.jump) {
      const Terms terms = load_terms(p, grad, x, weight, rstd, row, column);
      BT_UNROLL
      for (int i = 0; i < kPack; ++i) dot += terms.h.v[i] * terms.n.v[i];
    }
    const float mean = reduce_row<Sum>(at, shared, row, dot) / float(p.divisor);

    for (i64 column = row.first; column < row.width; column += row.jump) {
      const Terms terms = load_terms(p, grad, x, weight, rstd, row, column);
      Pack v = splat(0.0f);
      if (p.grad_sum.dtype != kAbsent) v = load(grad_sum, span(p.grad_sum, row, column));
      BT_UNROLL
      for (int i = 0; i < kPack; ++i) v.v[i] += rstd * (terms.h.v[i] - terms.n.v[i] * mean);
      store(grad_x, span(p.grad_x, row, column), v);
    }
  }
};

// A block per strip of columns and chunk of rows.
struct RmsNormWeightPartials {
  typedef RmsNormBackwardParams Params;
  typedef StripShared Shared;
  BT_CONST int kThreads = kRowThreads;

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* grad,
                        BT_GLOBAL const void* x, BT_GLOBAL const float* rstds, BT_GLOBAL float* partials) {
    i64 chunk = at.block;
    const i64 column = pop_index(chunk, ceil_div(p.width, kStrip)) * kStrip + lane_of(at) * kPack;
    Pack sums = splat(0.0f);
    for (i64 row = chunk * kStripWarps + warp_of(at); row < p.rows; row += p.chunks * kStripWarps) {
      const RawPack raw_grad = load_raw(grad, span(p.grad, offset(p.grad, row), column, p.width));
      const Pack v = load(x, span(p.x, offset(p.x, row), column, p.width)), g = unpack(raw_grad, p.grad.dtype);
      const float rstd = rstds[row];
      BT_UNROLL
      for (int i = 0; i < kPack; ++i) sums.v[i] += g.v[i] * (v.v[i] * rstd);
    }
    sums = sum_strip(at, shared, sums);
    if (warp_of(at) == 0) store(partials, span_of<float>(p.partials, offset(p.partials, chunk), column, p.width), sums);
  }
};

template <typename T>
BT_FN Pack held_gains(BT_GLOBAL const void* weight, BT_CONSTANT Operand& t, float shift, Row row, int n) {
  Pack gains = load_weights<T>(weight, t.dtype, row, n, 1.0f);
  BT_UNROLL
  for (int i = 0; i < kPack; ++i) gains.v[i] += t.dtype == kAbsent ? 0.0f : shift;
  return gains;
}

// RmsNorm on the dense path, with the same bits.
template <typename T>
struct DenseRmsNorm {
  typedef RmsNormParams Params;
  typedef RowShared Shared;
  BT_CONST int kThreads = kRowThreads, kResidentBlocks = sizeof(T) == 2 ? 4 : 2;

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* x,
                        BT_GLOBAL const void* residual, BT_GLOBAL const void* weight, BT_GLOBAL void* y,
                        BT_GLOBAL void* sum, BT_GLOBAL float* rstds) {
    const Row row = row_of(at, p.rows, p.width);
    const Held<T> held = hold<T>(x, offset(p.x, row.index), row);
    Pack v[kHeldPacks];
    if (p.residual.dtype == kAbsent) {
      BT_UNROLL
      for (int n = 0; n < kHeldPacks; ++n) v[n] = nth_held(held, n);
    } else {
      const Held<T> others = hold<T>(residual, offset(p.residual, row.index), row);
      BT_UNROLL
      for (int n = 0; n < kHeldPacks; ++n) {
        const Pack own = nth_held(held, n), other = nth_held(others, n);
        BT_UNROLL
        for (int i = 0; i < kPack; ++i) v[n].v[i] = own.v[i] + other.v[i];
        store_held<T>(sum, offset(p.sum, row.index), row, n, v[n]);
      }
    }
    float squares = 0.0f;
    BT_UNROLL
    for (int i = 0; i < kHeldPacks * kPack; ++i) squares += v[i / kPack].v[i % kPack] * v[i / kPack].v[i % kPack];
    const float rstd = math::rsqrt(reduce_row<Sum>(at, shared, row, squares) / float(p.divisor) + p.eps.value);
    if (p.keep_rstd && row.leader) rstds[row.index] = rstd;

    BT_UNROLL
    for (int n = 0; n < kHeldPacks; ++n) {
      const Pack gains = held_gains<T>(weight, p.weight, p.weight_offset.value, row, n);
      BT_UNROLL
      for (int i = 0; i < kPack; ++i) v[n].v[i] = v[n].v[i] * rstd * gains.v[i];
      store_held<T>(y, offset(p.y, row.index), row, n, v[n]);
    }
  }
};

// RmsNormBackward and RmsNormWeightPartials in one read. A team takes every `chunks`-th row.
template <typename T>
struct DenseRmsNormBackward {
  typedef RmsNormBackwardParams Params;
  typedef RowShared Shared;
  BT_CONST int kThreads = kRowThreads, kResidentBlocks = sizeof(T) == 2 ? 2 : 1;

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* grad,
                        BT_GLOBAL const void* grad_sum, BT_GLOBAL const void* x, BT_GLOBAL const void* weight,
                        BT_GLOBAL const float* rstds, BT_GLOBAL void* grad_x, BT_GLOBAL float* partials) {
    const Row chunk = row_of(at, p.chunks, p.width);
    Pack of_weight[kHeldPacks] = {};
    for (i64 first = 0; first < p.rows; first += p.chunks) {
      Row row = chunk;
      row.index += first;
      row.width = row.index < p.rows ? chunk.width : 0;
      const Held<T> grads = hold<T>(grad, offset(p.grad, row.index), row), xs = hold<T>(x, offset(p.x, row.index), row);
      const float rstd = row.width > 0 ? rstds[row.index] : 0.0f;

      float dot = 0.0f;
      BT_UNROLL
      for (int n = 0; n < kHeldPacks; ++n) {
        if (!is_held(row, n)) break;
        const Pack gains = held_gains<T>(weight, p.weight, p.weight_offset.value, row, n);
        const Pack g = nth_held(grads, n), v = nth_held(xs, n);
        BT_UNROLL
        for (int i = 0; i < kPack; ++i) {
          dot += g.v[i] * gains.v[i] * (v.v[i] * rstd);
          of_weight[n].v[i] += g.v[i] * (v.v[i] * rstd);
        }
      }
      Held<T> added = {};
      if (p.grad_sum.dtype != kAbsent) added = hold<T>(grad_sum, offset(p.grad_sum, row.index), row);
      const float mean = reduce_row<Sum>(at, shared, row, dot) / float(p.divisor);

      BT_UNROLL
      for (int n = 0; n < kHeldPacks; ++n) {
        if (!is_held(row, n)) break;
        const Pack gains = held_gains<T>(weight, p.weight, p.weight_offset.value, row, n);
        const Pack g = nth_held(grads, n), v = nth_held(xs, n);
        Pack result = nth_held(added, n);
        BT_UNROLL
        for (int i = 0; i < kPack; ++i) result.v[i] += rstd * (g.v[i] * gains.v[i] - v.v[i] * rstd * mean);
        store_held<T>(grad_x, offset(p.grad_x, row.index), row, n, result);
      }
    }
    if (p.partials.dtype == kAbsent) return;
    BT_UNROLL
    for (int n = 0; n < kHeldPacks; ++n)
      store_held<float>(partials, offset(p.partials, chunk.index), chunk, n, of_weight[n]);
  }
};

BT_KERNEL(DenseRmsNorm<float>)
BT_KERNEL(DenseRmsNorm<f16>)
BT_KERNEL(DenseRmsNorm<bf16>)
BT_KERNEL(DenseRmsNormBackward<float>)
BT_KERNEL(DenseRmsNormBackward<f16>)
BT_KERNEL(DenseRmsNormBackward<bf16>)
BT_KERNEL(RmsNorm)
BT_KERNEL(RmsNormBackward)
BT_KERNEL(RmsNormWeightPartials)

}  // namespace gpu
}  // namespace bt
