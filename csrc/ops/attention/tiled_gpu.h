// Many rows: both products run on the matrix tile.
#pragma once
#include "ops/attention/scores.h"

namespace bt {
namespace gpu {

BT_FN float as_stored(float, float x) { return x; }
BT_FN float as_stored(f16, float x) { return widen(to_f16(x)); }
BT_FN float as_stored(bf16, float x) { return widen(to_bf16(x)); }

// A block owns 64 rows, and kFeatures features of their output. Two lanes share a row's softmax.
template <typename T, int kFeatures>
struct AttendTiled {
  typedef AttentionParams Params;
  typedef Panels<T, 256> P;
  BT_CONST int kThreads = kPanelThreads;
  struct Shared {
    typename P::Own queries;
    typename P::Room room;
    u64 slots[kThreads / kWarp];
  };

  static BT_FN i64 blocks(BT_CONSTANT Params& p) {
    return p.batch * p.kv_heads * line_blocks(p.queries * p.group) * ceil_div(p.value_size, kFeatures);
  }

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_ATTENTION_INPUTS,
                        BT_GLOBAL void* out, BT_GLOBAL float* statistics, BT_GLOBAL void* remainder) {
    const AttentionInputs in = BT_GATHER_INPUTS;
    const RowWork w = row_work(at, p, in, p.value_size, kFeatures);
    if (w.count <= 0) return;
    const int row = w.first + own_line(at);
    const Lines queries = row_lines(p, w.h, q, p.q, p.head_size, w.first);
    float peak = -math::infinity(), total = 0.0f;
    typename P::template Sums<kFeatures> sums;
    P::zero(sums);

    bool staged = false;
    for (i64 key = w.reach.begin / 4 * 4; key < w.reach.end; key += kVisitors) {
      const Stretch<false> s = stretch_at<false>(p, in, w.h, row, key + first_visitor(at));
      const u64 seen = seen_visitors(at, p, shared.slots, s.visible, w.reach, key);
      if (!seen) continue;
      Cells cells =
          P::dots(at, shared.room, shared.queries, queries, staged, key_lines(w.h, k, p.k, p.head_size, key, seen));
      staged = true;
      cells = biased(p, in, w.h, s, capped(p, cells), P::spare_cells(at, shared.room));

      // Weights, and the running sums brought to the same peak.
      float top = peak;
      BT_UNROLL
      for (int j = 0; j < kTile; ++j) top = greater(top, cells.v[j]);
      top = reduce_lanes<Max>(top, 2);
      const float shrink = weight_of(peak, top);
      peak = top;
      total *= shrink;
      // The total is of the weights as the tile will hold them, so that what all values share passes exactly.
      BT_UNROLL
      for (int j = 0; j < kTile; ++j) total += cells.v[j] = as_stored(T(), weight_of(cells.v[j], top));
      if (p.dropout_bits > 0) cells = dropped(p, undropped(p, in, w.h, s), cells);
      warp_barrier();
      typename P::Mma::RowScale scale;
      P::Mma::load(at, scale, shared.room.scores[warp_of(at)], shrink);
      BT_UNROLL
      for (int t = 0; t < kFeatures / kTile; ++t) P::Mma::scale_rows(sums.tiles[t], scale);
      P::add_weighted(at, shared.room, sums, cells, key_lines(w.h, v, p.v, p.value_size, key, seen), w.first_feature);
    }

    total = reduce_lanes<Sum>(total, 2);
    const float inverse = total == 0.0f ? 0.0f : 1.0f / total;
    const bool exists = own_line(at) < w.count;
    P::write(at, shared.room, sums, inverse, out, p.out, row_offset(p, p.out, w.h, row), w.first_feature,
             exists ? p.value_size : 0, p.remainder ? remainder : nullptr);
    if (p.statistics && exists && w.first_feature == 0)
      statistics[2 * row_number(p, w.h, row) + at.rank % 2] = at.rank % 2 || total == 0.0f ? inverse : peak;
  }
};

BT_KERNEL_FLOATS(AttendTiled, 64)
BT_KERNEL_FLOATS(AttendTiled, 128)

}  // namespace gpu
}  // namespace bt
