// Few rows: bound by reading the cache, so each sequence's keys are split across blocks. The host chooses how
// many from the cache's capacity, and each block finds its share from the real length: nothing is read back.
#pragma once
#include "ops/attention/softmax.h"

namespace bt {
namespace gpu {

BT_FN Span state_span(i64 first) { return {first, 1, kPack, kF32, 1}; }

// A block takes kRows rows and one split. A team of lanes takes a key, a pack to a lane, and keeps a softmax
// state of its own until the end. T is the cache's type.
template <typename T, int kRows>
struct AttendSplit {
  typedef AttentionParams Params;
  BT_CONST int kThreads = 128, kAhead = 4;
  struct Shared {
    float sums[kRows][kPack][kThreads];
    float totals[kRows][kThreads];
    float slots[kThreads / kWarp];
  };

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_ATTENTION_INPUTS,
                        BT_GLOBAL void* out, BT_GLOBAL float* states) {
    const AttentionInputs in = BT_GATHER_INPUTS;
    const int all_rows = int(p.queries) * p.group;
    i64 b = at.block;
    const int first_row = int(pop_index(b, ceil_div(all_rows, kRows))) * kRows, rows = min(all_rows - first_row, kRows);
    const i64 head = pop_index(b, p.kv_heads), split = pop_index(b, p.splits);
    const Head h = checked_head(at, p, in, b, head);
    const int lanes = lanes_for(ceil_div(max(p.head_size, p.value_size), kPack)), teams = kThreads / lanes;
    const int team = at.rank / lanes, column = at.rank % lanes * kPack;

    const Range any = visible_keys(p, h, first_row, first_row + rows - 1);
    const i64 share = round_up(fast_div(any.end - any.begin + p.splits - 1, p.splits), 16);
    const i64 begin = any.begin + split * share;
    const int count = int(max(min(share, any.end - begin), i64(0)));

    Pack queries[kRows], sums[kRows];
    float max_score[kRows], total[kRows];
    int low[kRows], high[kRows];  // what each row sees of this split
    BT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const int row = first_row + min(r, rows - 1);
      const Range seen = visible_keys(p, h, row, row);
      low[r] = int(max(seen.begin - begin, i64(0)));
      high[r] = int(min(max(seen.end - begin, i64(0)), i64(count)));
      queries[r] = load(q, span(p.q, row_offset(p, p.q, h, row), column, p.head_size));
      sums[r] = splat(0.0f);
      max_score[r] = -math::infinity();
      total[r] = 0.0f;
    }

    for (int base = 0; base < count; base += kAhead * teams) {
      RawPack keys[kAhead], values[kAhead];
      bool kept[kAhead];
      BT_UNROLL
      for (int a = 0; a < kAhead; ++a) {
        const int j = base + a * teams + team;
        kept[a] = j < count && is_kept(p, in, h, 0, begin + j);
        keys[a] = load_raw(k, span_of<T>(p.k, key_offset(p.k, h, begin + j), column, kept[a] ? p.head_size : 0));
        values[a] = load_raw(v, span_of<T>(p.v, key_offset(p.v, h, begin + j), column, kept[a] ? p.value_size : 0));
      }

      float weights[kRows][kAhead];
      BT_UNROLL
      for (int a = 0; a < kAhead; ++a) {
        const int j = base + a * teams + team;
        const Pack key = unpack(keys[a], DTypeOf<T>::value);
        BT_UNROLL
        for (int r = 0; r < kRows; ++r) {
          float dot = 0.0f;
          BT_UNROLL
          for (int i = 0; i < kPack; ++i) dot += queries[r].v[i] * key.v[i];
          float score = score_of(p, reduce_lanes<Sum>(dot, lanes));
          const bool visible = kept[a] && j >= low[r] && j < high[r];
          if (has_bias(p) && visible) score += bias_of(p, in, h, first_row + min(r, rows - 1), begin + j);
          weights[r][a] = visible ? score : -math::infinity();
        }
      }
      BT_UNROLL
      for (int r = 0; r < kRows; ++r) {
        float top = max_score[r];
        BT_UNROLL
        for (int a = 0; a < kAhead; ++a) top = max(top, weights[r][a]);
        const float rescale = weight_of(max_score[r], top);
        max_score[r] = top;
        total[r] *= rescale;
        BT_UNROLL
        for (int i = 0; i < kPack; ++i) sums[r].v[i] *= rescale;
        BT_UNROLL
        for (int a = 0; a < kAhead; ++a) total[r] += weights[r][a] = weight_of(weights[r][a], top);
      }
      BT_UNROLL
      for (int a = 0; a < kAhead; ++a) {
        const Pack value = unpack(values[a], DTypeOf<T>::value);
        BT_UNROLL
        for (int i = 0; i < kRows * kPack; ++i)
          sums[i / kPack].v[i % kPack] += weights[i / kPack][a] * value.v[i % kPack];
      }
    }

    // Rescale the teams' states to one maximum; then team r adds up row r.
    float own_max = 0.0f;
    BT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const float top = reduce_block<Max, kThreads>(at, shared.slots, max_score[r]),
                  rescale = weight_of(max_score[r], top);
      if (team == r) own_max = top;
      shared.totals[r][at.rank] = total[r] * rescale;
      BT_UNROLL
      for (int i = 0; i < kPack; ++i) shared.sums[r][i][at.rank] = sums[r].v[i] * rescale;
    }
    barrier();
    if (team >= rows || column >= p.value_size) return;
    Pack merged = splat(0.0f), statistics = splat(0.0f);
    statistics.v[0] = own_max;
    for (int source = at.rank % lanes; source < kThreads; source += lanes) {
      statistics.v[1] += shared.totals[team][source];
      BT_UNROLL
      for (int i = 0; i < kPack; ++i) merged.v[i] += shared.sums[team][i][source];
    }
    if (p.splits == 1) {
      store(out, span(p.out, row_offset(p, p.out, h, first_row + team), column, p.value_size),
            normalised(merged, statistics.v[1]));
      return;
    }
    const i64 state = state_offset(p, b, head, first_row + team, split);
    store(states, state_span(state + column), merged);
    if (column == 0) store(states, state_span(state + state_size(p) - kPack), statistics);
  }
};

// A warp merges one pack of one row, its lanes taking turns at the splits.
struct MergeSplits {
  typedef AttentionParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = 128;

  static BT_FN i64 blocks(BT_CONSTANT Params& p) {
    return ceil_div(p.batch * p.kv_heads * p.queries * p.group * ceil_div(p.value_size, kPack), kThreads / kWarp);
  }

  static BT_FN void run(Place at, BT_SHARED Shared&, BT_CONSTANT Params& p, BT_GLOBAL const float* states,
                        BT_GLOBAL void* out) {
    i64 b = at.block * (kThreads / kWarp) + warp_of(at);
    const i64 column = pop_index(b, ceil_div(p.value_size, kPack)) * kPack;
    const int row = int(pop_index(b, p.queries * p.group));
    const i64 head = pop_index(b, p.kv_heads);
    if (b >= p.batch) return;

    const int statistics = state_size(p) - kPack;
    float max_score = -math::infinity(), total = 0.0f;
    for (int split = lane_of(at); split < p.splits; split += kWarp) {
      max_score = max(max_score, float(states[state_offset(p, b, head, row, split) + statistics]));
    }
    max_score = reduce_lanes<Max>(max_score, kWarp);
    Pack sums = splat(0.0f);
    for (int split = lane_of(at); split < p.splits; split += kWarp) {
      const i64 state = state_offset(p, b, head, row, split);
      const Pack part = load(states, state_span(state + column));
      const float share = weight_of(states[state + statistics], max_score);
      total += share * states[state + statistics + 1];
      BT_UNROLL
      for (int i = 0; i < kPack; ++i) sums.v[i] += share * part.v[i];
    }
    total = reduce_lanes<Sum>(total, kWarp);
    BT_UNROLL
    for (int i = 0; i < kPack; ++i) sums.v[i] = reduce_lanes<Sum>(sums.v[i], kWarp);
    const Head h = {b, 0, 0, p.queries, p.keys, int(head)};
    if (lane_of(at) == 0)
      store(out, span(p.out, row_offset(p, p.out, h, row), column, p.value_size), normalised(sums, total));
  }
};

BT_KERNEL_FLOATS(AttendSplit, 1)
BT_KERNEL_FLOATS(AttendSplit, 4)
BT_KERNEL(MergeSplits)

}  // namespace gpu
}  // namespace bt
