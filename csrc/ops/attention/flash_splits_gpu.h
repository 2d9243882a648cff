// Where few rows would leave a GPU idle, each sequence's keys are split among blocks. The host chooses how many from
// the cache's capacity, and each block finds its share from the real length, so nothing is read back.
#pragma once
#include "ops/attention/bounds.h"
#include "ops/attention/flash_finish_gpu.h"

namespace bt {
namespace gpu {

// Each split leaves a state for each row, in float32: the weighted values, then a pack with the largest score and the
// weights' sum.
BT_FN int state_size(BT_CONSTANT AttentionParams& p) { return round_up(p.value_size, kPack) + kPack; }

BT_FN i64 state_offset(BT_CONSTANT AttentionParams& p, Head h, int row, i64 split) {
  return (row_number(p, h, row) * p.splits + split) * state_size(p);
}

BT_FN Span state_span(i64 first) { return {first, 1, kPack, kF32, 1}; }

// A warp merges one pack of one row, its lanes taking turns at the splits.
struct MergeSplits {
  typedef AttentionParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = 128;

  static BT_FN i64 blocks(BT_CONSTANT Params& p) {
    return ceil_div(p.batch * p.kv_heads * p.queries * p.group * ceil_div(p.value_size, kPack), kThreads / kWarp);
  }

  static BT_FN void run(Place at, BT_SHARED Shared&, BT_CONSTANT Params& p, BT_ATTENTION_INPUTS,
                        BT_GLOBAL const float* states, BT_GLOBAL void* out, BT_GLOBAL float* lse) {
    const AttentionInputs in = BT_GATHER_INPUTS;
    i64 b = at.block * (kThreads / kWarp) + warp_of(at);
    const i64 column = pop_index(b, ceil_div(p.value_size, kPack)) * kPack;
    const int row = int(pop_index(b, p.queries * p.group));
    const i64 head = pop_index(b, p.kv_heads);
    if (b >= p.batch) return;
    const Head h = head_of(p, in, b, head);
    if (p.packed && !fits(h.first_query, h.queries, p.queries, p.packed_queries)) return;  // which has been reported
    if (row >= h.queries * p.group) return;

    const int statistics = state_size(p) - kPack;
    float max_score = kLowestFloat, total = 0.0f;
    for (int split = lane_of(at); split < p.splits; split += kWarp) {
      max_score = max(max_score, float(states[state_offset(p, h, row, split) + statistics]));
    }
    max_score = reduce_lanes<Max>(max_score, kWarp);
    Pack sums = splat(0.0f);
    for (int split = lane_of(at); split < p.splits; split += kWarp) {
      const i64 state = state_offset(p, h, row, split);
      const Pack part = load(states, state_span(state + column));
      const float share = quick_exp(states[state + statistics] - max_score);
      total += share * states[state + statistics + 1];
      BT_UNROLL
      for (int i = 0; i < kPack; ++i) sums.v[i] += share * part.v[i];
    }
    const FinishedRow finished = finish_row(p, in, h, row, max_score, reduce_lanes<Sum>(total, kWarp));
    BT_UNROLL
    for (int i = 0; i < kPack; ++i) sums.v[i] = normalised(reduce_lanes<Sum>(sums.v[i], kWarp), finished.factor);
    if (lane_of(at) > 0) return;
    store(out, span(p.out, row_offset(p, p.out, h, row), column, p.value_size), sums);
    if (column == 0) write_lse(p, h, row, finished, lse);
  }
};

BT_KERNEL(MergeSplits)

}  // namespace gpu
}  // namespace bt
