// Few rows: bound by reading the cache. A task takes one split of a sequence's keys and goes through it in memory
// order, a few keys of every head at a time. The splits' softmax states are then merged.
#include "ops/attention/softmax_cpu.h"

namespace bt::cpu::BT_ISA {
namespace {

constexpr i64 kKeys = 16, kMinSplitKeys = 128, kMaxSplits = 64;

template <typename A>
struct Split {
  using V = Vec<A>;

  const AttentionParams& p;
  const AttentionInputs in;
  const int rows = int(p.queries) * p.group;
  const i64 q_pitch = round_up(p.head_size, kLanes<A>), v_pitch = round_up(p.value_size, kLanes<A>);

  // A row's state: the weighted values, the weights' sum by lane, and the largest score.
  const i64 sums_at = v_pitch, max_at = v_pitch + kLanes<A>, state_size = v_pitch + 2 * kLanes<A>;

  // How a sequence's keys are split. That depends on the sequence alone, so the result does not depend on the threads
  // or on the rest of the batch.
  struct Splits {
    i64 begin, end, keys, count;
  };

  Splits splits_of(i64 b) const {
    const Range all = visible_keys(p, head_of(p, in, b, 0), 0, rows - 1);
    const i64 keys = max(kMinSplitKeys, round_up(ceil_div(all.end - all.begin, kMaxSplits), kKeys));
    return {all.begin, all.end, keys, ceil_div(all.end - all.begin, keys)};
  }

  // One step of the online softmax: turns a row's scores into weights, and rescales its state to the new maximum.
  BT_FN void softmax_step(A* scores, A* state) const {
    V top = load(scores);
    for (int j = kLanes<A>; j < kKeys; j += kLanes<A>) top = max_per_lane(top, load(scores + j));
    if (const A max_score = max_lanes(top); max_score > state[max_at]) {
      const V rescale = math::exp_of_negative(V(state[max_at] - max_score));
      for (i64 i = 0; i < max_at; i += kLanes<A>) store(state + i, load(state + i) * rescale);
      state[max_at] = max_score;
    }
    const V shift(state[max_at] == -kInfinity<A> ? 0 : state[max_at]);
    V sums = load(state + sums_at);
    for (int j = 0; j < kKeys; j += kLanes<A>) {
      const V weights = math::exp_of_negative(load(scores + j) - shift);
      store(scores + j, weights);
      sums = sums + weights;
    }
    store(state + sums_at, sums);
  }

  BT_FN void add_biases(const Head& h, i64 first, int keys, A* scores, A* staging) const {
    if (p.bias.dtype != kAbsent) read_bias(p, in, h, 0, rows, first, keys, staging, kKeys);
    for (int row = 0; p.bias.dtype != kAbsent && row < rows; ++row) {
      for (i64 i = row * kKeys; i < row * kKeys + keys; i += kLanes<A>)
        store(scores + i, load(scores + i) + load(staging + i));
    }
    for (int row = 0; p.slopes.dtype != kAbsent && row < rows; ++row) {
      const Vec<A> slope(slope_of(p, in, h, row));
      const A behind = A(first - position_of(p, h, row));
      for (int j = 0; j < kKeys; j += kLanes<A>) {
        A* at = scores + row * kKeys + j;
        store(at, load(at) - slope * math::abs(V::arange(behind + j, A(1))));
      }
    }
  }

  // `states` is [kv_heads, rows].
  void attend(i64 b, const Splits& s, i64 split, i64 first_head, i64 end_head, A* states) const {
    const Scratch<A> queries((end_head - first_head) * rows * q_pitch), scores(2 * rows * kKeys),
        values(kKeys * v_pitch);
    fill<A>(scores, rows * kKeys, 0);
    Head h = head_of(p, in, b, 0);
    for (h.index = int(first_head); h.index < end_head; ++h.index) {
      A* to = queries + (h.index - first_head) * rows * q_pitch;
      read_rows<A>(p, in.q, p.q, h, 0, rows, p.head_size, value_of<A>(p.scale), to, q_pitch);
    }
    for (i64 i = first_head * rows; i < end_head * rows; ++i) {
      fill<A>(states + i * state_size, max_at, 0);
      states[i * state_size + max_at] = -kInfinity<A>;
    }
    const Range seen_by_all = {visible_keys(p, h, rows - 1, rows - 1).begin, visible_keys(p, h, 0, 0).end};
    const bool values_in_place = p.v.dtype == DTypeOf<A>::value && v_pitch == p.value_size;
    const i64 end = min(s.end, s.begin + (split + 1) * s.keys);

    for (i64 first = s.begin + split * s.keys; first < end; first += kKeys) {
      const int keys = int(min(kKeys, end - first));
      const u64 kept = kept_keys(p, in, h, 0, first, keys);
      if (kept == 0) continue;
      const bool whole = kept == (1 << kKeys) - 1 && first >= seen_by_all.begin && first + keys <= seen_by_all.end;

      for (i64 head = first_head; head < end_head; ++head) {
        A* state = states + head * rows * state_size;
        h.index = int(head);
        const Block tile = key_block(in.v, p.v, h, first);
        // The values are prefetched while the keys are read, and the next keys while the values are.
        const Block key_tile = key_block(in.k, p.k, h, first);
        const i64 to_values = reinterpret_cast<uintptr_t>(tile.data) - reinterpret_cast<uintptr_t>(key_tile.data);
        dots<A>({rows, keys, p.head_size, queries + (head - first_head) * rows * q_pitch, q_pitch, key_tile, scores,
                 kKeys, to_values});
        const bool wraps = head + 1 == end_head;
        const i64 to_next = offset(p.k, 0, wraps ? kKeys : 0, wraps ? first_head - head : 1);
        prefetch_rows(key_tile.at(0, to_next), kKeys, p.head_size);
        apply_softcap<A>(p, scores, rows * kKeys);
        add_biases(h, first, keys, scores, scores + rows * kKeys);
        for (int row = 0; row < rows; ++row) {
          if (!whole) {
            const u64 seen = kept & bits_in(visible_keys(p, h, row, row), first, keys);
            for (int j = 0; j < kKeys; ++j) {
              if (!(seen >> j & 1)) scores[row * kKeys + j] = -kInfinity<A>;
            }
          }
          softmax_step(scores + row * kKeys, state + row * state_size);
        }
        const bool in_place = values_in_place && kept == (u64(1) << keys) - 1;
        if (!in_place) {
          read_block<A>(tile, keys, p.value_size, values, v_pitch);
          zero_unseen<A>(values, v_pitch, keys, kept);
        }
        multiply<A>({rows, v_pitch, keys, scores, kKeys, 1, in_place ? static_cast<const A*>(tile.data) : values.get(),
                     in_place ? tile.stride : v_pitch, state, state_size, true});
      }
    }
  }

  void merge(const A* states, i64 count, i64 spacing, void* to) const {
    alignas(64) A merged[kMaxHead + kLanes<A>];
    fill<A>(merged, max_at, 0);
    A max_score = -kInfinity<A>;
    for (i64 s = 0; s < count; ++s) max_score = max(max_score, states[s * spacing + max_at]);
    for (const A* state = states; state < states + count * spacing; state += spacing) {
      const V share = math::exp_of_negative(V(state[max_at] == max_score ? 0 : state[max_at] - max_score));
      for (i64 i = 0; i < max_at; i += kLanes<A>)
        store(merged + i, math::fma(load(state + i), share, load(merged + i)));
    }
    const A total = sum_lanes(load(merged + sums_at));
    for (i64 i = 0; i < v_pitch; i += kLanes<A>) store(merged + i, total == 0 ? V(0) : load(merged + i) / V(total));
    write_row(merged, p.value_size, to, p.out.dtype);
  }

  void run(void* out) const {
    const Scratch<i64> first_task(p.batch + 1);
    i64 keys = first_task[0] = 0;
    for (i64 b = 0; b < p.batch; ++b) {
      const Splits s = splits_of(b);
      first_task[b + 1] = first_task[b] + s.count;
      keys += s.end - s.begin;
    }
    // With too few splits for the threads, share out the heads as well.
    const i64 tasks = first_task[p.batch], all_rows = i64(p.kv_heads) * rows, spacing = all_rows * state_size;
    const i64 parts = min<i64>(p.kv_heads, ceil_div<i64>(2 * thread_count() - 1, max<i64>(tasks, 1)));
    const i64 cost = keys * p.kv_heads * (p.head_size + p.value_size) / max<i64>(tasks * parts, 1);
    const Scratch<A> states(tasks * spacing);
    parallel_tasks(tasks * parts, cost, [&](i64 index) {
      const i64 task = index / parts, part = index % parts;
      i64 b = 0;
      for (i64 high = p.batch; high - b > 1;) (first_task[(b + high) / 2] <= task ? b : high) = (b + high) / 2;
      attend(b, splits_of(b), task - first_task[b], part * p.kv_heads / parts, (part + 1) * p.kv_heads / parts,
             states + task * spacing);
    });
    parallel_for(p.batch * all_rows, ceil_div(tasks, p.batch) * v_pitch, [&](i64 begin, i64 end) {
      for (i64 index = begin; index < end; ++index) {
        const i64 b = index / all_rows, row = index % all_rows;
        merge(states + first_task[b] * spacing + row * state_size, first_task[b + 1] - first_task[b], spacing,
              advance(out, p.out.dtype, row_offset(p, p.out, head_of(p, in, b, row / rows), int(row % rows))));
      }
    });
  }
};

}  // namespace

void attend_split(const AttentionParams& p, BT_ATTENTION_INPUTS, void* out) {
  with_arithmetic_type(p.q.dtype, [&]<typename A>(A) { Split<A>{p, BT_GATHER_INPUTS}.run(out); });
}

}  // namespace bt::cpu::BT_ISA
