// Many rows: both products run on the matrix tile.
#pragma once
#include "ops/attention/scores.h"

namespace bt {
namespace gpu {

BT_FN float as_stored(float, float x) { return x; }
BT_FN float as_stored(f16, float x) { return widen(to_f16(x)); }
BT_FN float as_stored(bf16, float x) { return widen(to_bf16(x)); }

// A block owns 64 rows, and kFeatures features of their output. Two lanes share a row's softmax. With several
// splits it takes one share of their keys, and `out` is the states that MergeSplits reads.
template <typename T, int kFeatures>
struct AttendTiled {
  typedef AttentionParams Params;
  typedef Panels<T, 256> P;
  BT_CONST int kThreads = kPanelThreads;
  struct Shared {
    typename P::Resident queries;
    typename P::Workspace workspace;
    u64 slots[kThreads / kWarp];
  };

  static BT_FN i64 blocks(BT_CONSTANT Params& p) {
    return p.batch * p.kv_heads * line_blocks(p.queries * p.group) * ceil_div(p.value_size, kFeatures) * p.splits;
  }

  // A split's share of the keys in reach: whole tiles, from a multiple of four.
  static BT_FN Range share_of(BT_CONSTANT Params& p, Range reach, i64 split) {
    const i64 first = reach.begin / 4 * 4;
    const i64 share = round_up(fast_div(reach.end - first + p.splits - 1, p.splits), kStreamedLines);
    return {first + split * share, min(first + (split + 1) * share, reach.end)};
  }

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_ATTENTION_INPUTS,
                        BT_GLOBAL void* out, BT_GLOBAL float* statistics, BT_GLOBAL void* remainder) {
    const AttentionInputs in = BT_GATHER_INPUTS;
    const i64 split = pop_index(at.block, p.splits);
    const RowWork w = row_work(at, p, in, p.value_size, kFeatures);
    if (w.count <= 0) return;
    const int row = w.first + resident_line(at);
    const Lines queries = row_lines(p, w.h, q, p.q, p.head_size, w.first);
    float max_score = -math::infinity(), total = 0.0f;
    typename P::template Sums<kFeatures> sums;
    P::zero(sums);

    bool staged = false;
    const Range keys = share_of(p, w.reach, split);
    for (i64 key = keys.begin; key < keys.end; key += kStreamedLines) {
      const ScoreRun<false> s = score_run_at<false>(p, in, w.h, row, key + first_streamed(at));
      const u64 seen = seen_streamed(at, p, shared.slots, s.visible, w.reach, key);
      if (!seen) continue;
      Cells cells = P::dots(at, shared.workspace, shared.queries, queries, staged,
                            key_lines(w.h, k, p.k, p.head_size, key, seen));
      staged = true;
      cells = biased(p, in, w.h, s, capped(p, cells), P::scratch_cells(at, shared.workspace));

      // The online softmax: the weights, and the running sums rescaled to the new maximum.
      float top = max_score;
      BT_UNROLL
      for (int j = 0; j < kTile; ++j) top = max(top, cells.v[j]);
      top = reduce_lanes<Max>(top, 2);
      const float rescale = weight_of(max_score, top);
      max_score = top;
      total *= rescale;
      // The total adds up the weights as rounded to T, so that they sum to exactly 1 in the product with V.
      BT_UNROLL
      for (int j = 0; j < kTile; ++j) total += cells.v[j] = as_stored(T(), weight_of(cells.v[j], top));
      if (p.dropout_bits > 0) cells = apply_dropout(p, dropout_mask(p, in, w.h, s), cells);
      warp_barrier();
      typename P::Mma::RowScale scale;
      P::Mma::load(at, scale, shared.workspace.scores[warp_of(at)], rescale);
      BT_UNROLL
      for (int t = 0; t < kFeatures / kTile; ++t) P::Mma::scale_rows(sums.tiles[t], scale);
      P::add_weighted(at, shared.workspace, sums, cells, key_lines(w.h, v, p.v, p.value_size, key, seen),
                      w.first_feature);
    }

    total = reduce_lanes<Sum>(total, 2);
    const float inverse = total == 0.0f ? 0.0f : 1.0f / total;
    const bool exists = resident_line(at) < w.count, partial = p.splits > 1;
    const i64 start = partial ? state_offset(p, w.h.b, w.h.index, row, split) : row_offset(p, p.out, w.h, row);
    const int size = partial ? state_size(p) - kPack : p.value_size;
    P::write(at, shared.workspace, sums, partial && total != 0.0f ? 1.0f : inverse, out, p.out, start, w.first_feature,
             exists ? size : 0, p.remainder ? remainder : nullptr);
    if (partial && exists && w.first_feature == 0)
      ((BT_GLOBAL float*)out)[start + size + at.rank % 2] = at.rank % 2 ? total : max_score;
    if (p.statistics && exists && w.first_feature == 0)
      statistics[2 * row_number(p, w.h, row) + at.rank % 2] = at.rank % 2 || total == 0.0f ? inverse : max_score;
  }
};

BT_KERNEL_FLOATS(AttendTiled, 64)
BT_KERNEL_FLOATS(AttendTiled, 128)

}  // namespace gpu
}  // namespace bt
