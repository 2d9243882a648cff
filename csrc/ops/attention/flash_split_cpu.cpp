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
  const i64 q_pitch = round_up(p.head_size, kLanes<A>), v_pitch = round_up(p.value_size, kLanes<A>);

  // A row's state: the weighted values, the weights' sum by lane, and the largest score.
  const i64 sums_at = v_pitch, max_at = v_pitch + kLanes<A>, state_size = v_pitch + 2 * kLanes<A>;

  // How a sequence's keys are split. That depends on the sequence alone, so the result does not depend on the threads
  // or on the rest of the batch.
  struct Splits {
    i64 begin, end, keys, count;
    int rows;                     // of a key head; 0 for a sequence that is not this kernel's
    i64 first_task, first_state;  // the states are [splits, kv_heads, rows]
  };

  Splits splits_of(i64 b) const {
    const Head h = head_of(p, in, b, 0);
    if (h.queries == 0 || !has_few_rows(p, h.queries)) return {};
    const int rows = int(h.queries) * p.group;
    const Range all = visible_keys(p, h, 0, rows - 1);
    const i64 share = ceil_div(all.end - all.begin, min<i64>(kMaxSplits, p.max_splits));
    const i64 keys = max(kMinSplitKeys, round_up(share, kKeys));
    return {all.begin, all.end, keys, ceil_div(all.end - all.begin, keys), rows, 0, 0};
  }

  // Copies keys or values that lie in several blocks.
  Block gather(const void* data, const Operand& t, const Head& h, i64 first, int keys, int size, A* to) const {
    const i64 pitch = round_up(size, kLanes<A>);
    for_runs(p, in, h, first, keys, [&](i64 j, i64 n, Slot slot) BT_INLINE {
      read_block<A>(key_block(data, t, h, slot), n, size, to + j * pitch, pitch);
    });
    return {to, DTypeOf<A>::value, pitch, 1};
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

  BT_FN void add_biases(const Head& h, int rows, i64 first, int keys, A* scores, A* staging) const {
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
    const int rows = s.rows;
    const Scratch<A> queries((end_head - first_head) * rows * q_pitch), scores(2 * rows * kKeys);
    const Scratch<A> staging(kKeys * max(q_pitch, v_pitch));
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

    int keys;
    for (i64 first = s.begin + split * s.keys; first < end; first += keys) {
      // Tiles of a paged cache end at multiples of kKeys, which keeps each within a block of any usual size.
      keys = int(min(kKeys - (is_paged(p.pages) ? first % kKeys : 0), end - first));
      const u64 kept = kept_keys(p, in, h, 0, first, keys);
      if (kept == 0) continue;
      const bool whole = kept == (1 << kKeys) - 1 && first >= seen_by_all.begin && first + keys <= seen_by_all.end;
      const Slot slot = key_slot(p, in, h, first);
      const Slot next_slot = first + keys < s.end ? key_slot(p, in, h, first + keys) : slot;
      const bool in_one_block = keys_in_block(p, slot, keys) == keys;

      for (i64 head = first_head; head < end_head; ++head) {
        A* state = states + head * rows * state_size;
        h.index = int(head);
        // The values are prefetched while the keys are read, and the next keys while the values are.
        Block key_tile = key_block(in.k, p.k, h, slot), value_tile = key_block(in.v, p.v, h, slot);
        const i64 to_values = reinterpret_cast<uintptr_t>(value_tile.data) - reinterpret_cast<uintptr_t>(key_tile.data);
        if (!in_one_block) key_tile = gather(in.k, p.k, h, first, keys, p.head_size, staging);
        dots<A>({rows, keys, p.head_size, queries + (head - first_head) * rows * q_pitch, q_pitch, key_tile, scores,
                 kKeys, in_one_block ? to_values : 0});
        const bool wraps = head + 1 == end_head;
        Head next = h;
        next.index = int(wraps ? first_head : head + 1);
        prefetch_rows(key_block(in.k, p.k, next, wraps ? next_slot : slot), kKeys, p.head_size);
        apply_softcap<A>(p, scores, rows * kKeys);
        add_biases(h, rows, first, keys, scores, scores + rows * kKeys);
        for (int row = 0; row < rows; ++row) {
          if (!whole) {
            const u64 seen = kept & bits_in(visible_keys(p, h, row, row), first, keys);
            for (int j = 0; j < kKeys; ++j) {
              if (!(seen >> j & 1)) scores[row * kKeys + j] = -kInfinity<A>;
            }
          }
          softmax_step(scores + row * kKeys, state + row * state_size);
        }
        if (!(values_in_place && in_one_block && kept == (u64(1) << keys) - 1)) {
          value_tile = gather(in.v, p.v, h, first, keys, p.value_size, staging);
          zero_unseen<A>(staging, v_pitch, keys, kept);
        }
        multiply<A>({rows, v_pitch, keys, scores, kKeys, 1, static_cast<const A*>(value_tile.data), value_tile.stride,
                     state, state_size, true});
      }
    }
  }

  // `states` are the row's, `spacing` apart.
  void merge(const Head& h, int row, const A* states, i64 count, i64 spacing, void* out, void* lse) const {
    alignas(64) A merged[kMaxHead + kLanes<A>];
    fill<A>(merged, max_at, 0);
    A max_score = -kInfinity<A>;
    for (i64 s = 0; s < count; ++s) max_score = max(max_score, states[s * spacing + max_at]);
    for (i64 s = 0; s < count; ++s) {
      const A* state = states + s * spacing;
      const V share = math::exp_of_negative(V(state[max_at] == max_score ? 0 : state[max_at] - max_score));
      for (i64 i = 0; i < max_at; i += kLanes<A>)
        store(merged + i, math::fma(load(state + i), share, load(merged + i)));
    }
    const A factor = finish_row(p, in, h, row, max_score, sum_lanes(load(merged + sums_at)), lse).factor;
    for (i64 i = 0; i < v_pitch; i += kLanes<A>) store(merged + i, factor == 0 ? V(0) : load(merged + i) * V(factor));
    write_row(merged, p.value_size, advance(out, p.out.dtype, row_offset(p, p.out, h, row)), p.out.dtype);
  }

  void run(void* out, void* lse) const {
    const Scratch<Splits> sequences(p.batch);
    i64 tasks = 0, state_count = 0, keys = 0;
    int most_rows = 0;
    for (i64 b = 0; b < p.batch; ++b) {
      Splits& s = sequences[b] = splits_of(b);
      s.first_task = tasks;
      s.first_state = state_count;
      tasks += s.count;
      state_count += s.count * p.kv_heads * s.rows;
      keys += s.end - s.begin;
      most_rows = max(most_rows, s.rows);
    }
    if (most_rows == 0) return;
    const Scratch<A> states(state_count * state_size);

    // With too few splits for the threads, share out the heads as well.
    const i64 parts = min<i64>(p.kv_heads, ceil_div<i64>(2 * thread_count() - 1, max<i64>(tasks, 1)));
    const i64 cost = keys * p.kv_heads * (p.head_size + p.value_size) / max<i64>(tasks * parts, 1);
    parallel_tasks(tasks * parts, cost, [&](i64 index) {
      const i64 task = index / parts, part = index % parts;
      i64 b = 0;
      for (i64 high = p.batch; high - b > 1;)
        (sequences[(b + high) / 2].first_task <= task ? b : high) = (b + high) / 2;
      const Splits& s = sequences[b];
      const i64 split = task - s.first_task;
      attend(b, s, split, part * p.kv_heads / parts, (part + 1) * p.kv_heads / parts,
             states + (s.first_state + split * p.kv_heads * s.rows) * state_size);
    });

    parallel_for(p.batch * p.kv_heads * most_rows, ceil_div(tasks, p.batch) * v_pitch, [&](i64 begin, i64 end) {
      for (i64 index = begin; index < end; ++index) {
        const i64 b = index / most_rows / p.kv_heads, head = index / most_rows % p.kv_heads;
        const int row = int(index % most_rows);
        const Splits& s = sequences[b];
        if (row >= s.rows) continue;
        merge(head_of(p, in, b, head), row, states + (s.first_state + head * s.rows + row) * state_size, s.count,
              p.kv_heads * s.rows * state_size, out, lse);
      }
    });
  }
};

}  // namespace

void attend_split(const AttentionParams& p, BT_ATTENTION_INPUTS, void* out, void* lse) {
  with_arithmetic_type(p.q.dtype, [&]<typename A>(A) { Split<A>{p, BT_GATHER_INPUTS}.run(out, lse); });
}

}  // namespace bt::cpu::BT_ISA
