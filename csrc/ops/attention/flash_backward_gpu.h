// The equations are in flash_backward_cpu.cpp. One kernel owns rows and sums dQ, and another owns keys and sums dK and
// dV. Each recomputes the weights, so that no two blocks add to one place, unless they share a bias.
#pragma once
#include "ops/attention/scores.h"

namespace bt {
namespace gpu {

BT_CONST int kRowMax = 0, kRowInverseSum = 1, kRowMean = 2;

template <typename T>
struct GradientShared {
  typedef Panels<T, 128> P;
  typename P::Resident for_scores, for_grad_weights;  // q and the output's gradient, or k and v
  typename P::Workspace workspace;
  u64 slots[kPanelThreads / kWarp];
  float rows[3][kStreamedLines];  // for each streamed row: its maximum, the reciprocal of its sum, and grad . out
};

// dS for one cell. Where the weight is 0, its gradient may be NaN.
BT_FN float score_gradient(float weight, float grad_weight, float mean) {
  return weight == 0.0f ? 0.0f : weight * (grad_weight - mean);
}

// From the gradients of the capped scores to those of the scores before.
BT_FN Cells uncapped(BT_CONSTANT AttentionParams& p, Cells grads, Cells capped_scores) {
  if (p.softcap.value > 0.0f) {
    BT_UNROLL
    for (int j = 0; j < kTile; ++j) {
      const float t = capped_scores.v[j] / p.softcap.value;
      grads.v[j] = grads.v[j] == 0.0f ? 0.0f : grads.v[j] * (1.0f - t * t);
    }
  }
  return grads;
}

// It also writes `means`, each row's grad . out, for the kernel below.
template <typename T, int kFeatures>
struct AttendGradientOfQueries {
  typedef AttentionGradientParams Params;
  typedef GradientShared<T> Shared;
  typedef typename Shared::P P;
  BT_CONST int kThreads = kPanelThreads;

  static BT_FN i64 blocks(BT_CONSTANT AttentionParams& p) {
    return p.batch * p.kv_heads * line_blocks(p.queries * p.group) * ceil_div(p.head_size, kFeatures);
  }

  // A warp adds a row at a time, with its lanes along the keys. On a grid, one lane of each pair adds all the row's
  // vertical terms and the other its horizontal ones, which keeps the order fixed.
  static BT_FN void add_to_bias(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& g, RowWork w, i64 key,
                                Cells cells, BT_GLOBAL float* grad_bias) {
    BT_CONSTANT AttentionParams& p = g.call;
    BT_SHARED const float* tile = shared.workspace.scores[warp_of(at)];
    BT_UNROLL
    for (int j = 0; j < kTile; ++j) P::scratch_cells(at, shared.workspace)[j] = cells.v[j];
    warp_barrier();
    for (int i = 0; i < (p.grid_w == 0 ? kTile : kStreamedLines); ++i) {
      const int line = p.grid_w == 0 ? i : lane_of(at) / 2, row = w.first + warp_of(at) * kTile + line;
      const int j = p.grid_w == 0 ? lane_of(at) : i;
      const float value = tile[line * P::kScorePitch + j];
      if (value == 0.0f) continue;  // as all are that do not exist
      const i64 column = p.grid_w == 0 ? key + j
                         : at.rank % 2 ? horizontal_term(p, row, int(key + j) % p.grid_w)
                                       : vertical_term(p, row, int(key + j) / p.grid_w);
      global_add(grad_bias + score_offset(p, g.bias, w.h, row, column), value);
    }
  }

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& g, BT_ATTENTION_INPUTS,
                        BT_GLOBAL const void* out, BT_GLOBAL const float* statistics, BT_GLOBAL const void* remainder,
                        BT_GLOBAL const void* grad, BT_GLOBAL float* means, BT_GLOBAL void* grad_q,
                        BT_GLOBAL float* grad_bias) {
    BT_CONSTANT AttentionParams& p = g.call;
    const AttentionInputs in = BT_GATHER_INPUTS;
    const RowWork w = row_work(at, p, in, p.head_size, kFeatures);
    if (w.count <= 0) return;
    const int row = w.first + resident_line(at);
    const bool exists = resident_line(at) < w.count;
    const Lines queries = row_lines(p, w.h, q, p.q, p.head_size, w.first);
    const Lines grads = row_lines(p, w.h, grad, g.grad, p.value_size, w.first);

    float mean = 0.0f;
    for (int column = at.rank % 2 * kPack; column < p.value_size; column += 2 * kPack) {
      const Pack a = load(grad, span(grads, resident_line(at), column));
      const Span from = span(row_lines(p, w.h, out, p.out, p.value_size, w.first), resident_line(at), column);
      const Pack b = load(out, from), rest = p.remainder ? load(remainder, from) : splat(0.0f);
      BT_UNROLL
      for (int i = 0; i < kPack; ++i) mean += a.v[i] * (b.v[i] + rest.v[i]);
    }
    mean = reduce_lanes<Sum>(mean, 2);
    const i64 number = row_number(p, w.h, row);
    if (exists && w.first_feature == 0 && at.rank % 2 == 0) means[number] = mean;
    const float shift = exists ? statistics[2 * number] : 0.0f, inverse = exists ? statistics[2 * number + 1] : 0.0f;
    typename P::template Sums<kFeatures> sums;
    P::zero(sums);

    bool staged = false;
    for (i64 key = w.reach.begin / 4 * 4; key < w.reach.end; key += kStreamedLines) {
      const ScoreRun<false> s = score_run_at<false>(p, in, w.h, row, key + first_streamed(at));
      const u64 seen = seen_streamed(at, p, shared.slots, s.visible, w.reach, key);
      if (!seen) continue;
      const Lines keys = key_lines(w.h, k, p.k, p.head_size, key, seen);
      Cells cells = P::dots(at, shared.workspace, shared.for_grad_weights, grads, staged,
                            key_lines(w.h, v, p.v, p.value_size, key, seen));
      const Cells before = capped(p, P::dots(at, shared.workspace, shared.for_scores, queries, staged, keys));
      staged = true;
      const Cells scores = biased(p, in, w.h, s, before, P::scratch_cells(at, shared.workspace));
      if (p.dropout_bits > 0) cells = apply_dropout(p, dropout_mask(p, in, w.h, s), cells);
      BT_UNROLL
      for (int j = 0; j < kTile; ++j) {
        const float weight = s.visible >> j & 1 ? math::exp(scores.v[j] - shift) * inverse : 0.0f;
        cells.v[j] = score_gradient(weight, cells.v[j], mean);
      }
      if (g.bias.dtype != kAbsent && w.first_feature == 0) add_to_bias(at, shared, g, w, key, cells, grad_bias);
      P::add_weighted(at, shared.workspace, sums, uncapped(p, cells, before), keys, w.first_feature);
    }
    P::write(at, shared.workspace, sums, p.scale.value, grad_q, g.q, row_offset(p, g.q, w.h, row), w.first_feature,
             exists ? p.head_size : 0);
  }
};

template <typename T, int kFeatures>
struct AttendGradientOfKeys {
  typedef AttentionGradientParams Params;
  typedef GradientShared<T> Shared;
  typedef typename Shared::P P;
  BT_CONST int kThreads = kPanelThreads;

  static BT_FN int parts(BT_CONSTANT AttentionParams& p) { return ceil_div(max(p.head_size, p.value_size), kFeatures); }
  static BT_FN i64 blocks(BT_CONSTANT AttentionParams& p) {
    return p.batch * p.kv_heads * line_blocks(p.keys) * parts(p);
  }

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& g, BT_ATTENTION_INPUTS,
                        BT_GLOBAL const float* statistics, BT_GLOBAL const void* grad, BT_GLOBAL const float* means,
                        BT_GLOBAL void* grad_k, BT_GLOBAL void* grad_v) {
    BT_CONSTANT AttentionParams& p = g.call;
    const AttentionInputs in = BT_GATHER_INPUTS;
    i64 b = at.block;
    const int first_feature = int(pop_index(b, parts(p))) * kFeatures;
    const i64 first = pop_index(b, line_blocks(p.keys)) * kResidentLines, index = pop_index(b, p.kv_heads),
              key = first + resident_line(at);
    const Head h = checked_head(at, p, in, b, index);
    if (first >= h.keys) return;
    const Lines keys = key_lines(h, k, p.k, p.head_size, first, first_bits(h.keys - first));
    const Lines values = key_lines(h, v, p.v, p.value_size, first, keys.present);
    const Range reach = seeing_rows(p, h, first, min(first + kResidentLines, h.keys) - 1);
    typename P::template Sums<kFeatures> key_sums, value_sums;
    P::zero(key_sums);
    P::zero(value_sums);

    bool staged = false;
    for (int row = int(reach.begin); row < reach.end; row += kStreamedLines) {
      const ScoreRun<true> s = score_run_at<true>(p, in, h, row + first_streamed(at), key);
      if (!seen_streamed(at, p, shared.slots, s.visible, reach, row)) continue;
      const Lines queries = row_lines(p, h, q, p.q, p.head_size, row);
      const Lines grads = row_lines(p, h, grad, g.grad, p.value_size, row);
      Cells cells = P::dots(at, shared.workspace, shared.for_grad_weights, values, staged, grads);
      // Each product has barriers, which come between this and its readers.
      if (warp_of(at) < 3 && row + lane_of(at) < reach.end) {
        const i64 number = row_number(p, h, row + lane_of(at));
        shared.rows[warp_of(at)][lane_of(at)] = warp_of(at) < 2 ? statistics[2 * number + warp_of(at)] : means[number];
      }
      const Cells before = capped(p, P::dots(at, shared.workspace, shared.for_scores, keys, staged, queries));
      staged = true;
      Cells weights = biased(p, in, h, s, before, P::scratch_cells(at, shared.workspace));
      const u32 kept = p.dropout_bits > 0 ? dropout_mask(p, in, h, s) : ~0u;
      cells = apply_dropout(p, kept, cells);
      BT_UNROLL
      for (int j = 0; j < kTile; ++j) {
        const int i = first_streamed(at) + j;
        weights.v[j] = s.visible >> j & 1
                           ? math::exp(weights.v[j] - shared.rows[kRowMax][i]) * shared.rows[kRowInverseSum][i]
                           : 0.0f;
        cells.v[j] = score_gradient(weights.v[j], cells.v[j], shared.rows[kRowMean][i]);
      }
      cells = uncapped(p, cells, before);
      P::add_weighted(at, shared.workspace, value_sums, apply_dropout(p, kept, weights), grads, first_feature);
      P::add_weighted(at, shared.workspace, key_sums, cells, queries, first_feature);
    }
    const bool exists = key < h.keys;
    P::write(at, shared.workspace, key_sums, p.scale.value, grad_k, g.k, key_offset(g.k, h, key), first_feature,
             exists ? p.head_size : 0);
    P::write(at, shared.workspace, value_sums, 1.0f, grad_v, g.v, key_offset(g.v, h, key), first_feature,
             exists ? p.value_size : 0);
  }
};

BT_KERNEL_FLOATS(AttendGradientOfQueries, 64)
BT_KERNEL_FLOATS(AttendGradientOfQueries, 128)
BT_KERNEL_FLOATS(AttendGradientOfKeys, 64)

}  // namespace gpu
}  // namespace bt
