// Many rows: bound by arithmetic. A task takes a few blocks of rows through the keys together, so that each tile of K
// and V is fetched once for all of them.
#include <optional>

#include "ops/attention/scores_cpu.h"

namespace bt::cpu::BT_ISA {
namespace {

constexpr int kMaxBlocks = 4;

template <typename A>
struct Outputs {
  void *out, *lse;
  A* statistics;
  void* remainder;
};

// The softmax of a block of rows, so far.
template <typename A>
struct OnlineSoftmax {
  using V = Vec<A>;

  RowBlock<A> rows;
  A* sums;  // [value_size, kRows]
  alignas(64) A max_score[kRows], total[kRows];
  Visibility visible;

  OnlineSoftmax(const RowBlock<A>& rows, A* sums) : rows(rows), sums(sums) {
    fill<A>(sums, rows.p.value_size * kRows, 0);
    fill<A>(max_score, kRows, -kInfinity<A>);
    fill<A>(total, kRows, 0);
  }

  // One step of the online softmax: turns scores into weights, and rescales the sums to the new maximum.
  void softmax_step(A* scores, int keys) {
    for (int i = 0, size = rows.p.value_size; i < rows.lanes; i += kLanes<A>) {
      const V before = load(max_score + i);
      V top = before, other = load(scores + (keys - 1) * kRows + i);
      for (int j = 0; j + 1 < keys; j += 2) {
        top = max_per_lane(top, load(scores + j * kRows + i));
        other = max_per_lane(other, load(scores + (j + 1) * kRows + i));
      }
      top = max_per_lane(top, other);
      const V shift = math::select(top == V(-kInfinity<A>), V(0), top);
      V added(0);
      for (int j = 0; j < keys; ++j) {
        const V weights = math::exp_of_negative(load(scores + j * kRows + i) - shift);
        store(scores + j * kRows + i, weights);
        added = added + weights;
      }
      const V rescale = math::exp_of_negative(before - shift);
      store(max_score + i, top);
      store(total + i, math::fma(load(total + i), rescale, added));
      for (int d = 0; d < size; ++d) store(sums + d * kRows + i, load(sums + d * kRows + i) * rescale);
    }
  }

  // A row that saw no key gives zeros.
  void finish(A* staging, i64 pitch, const Outputs<A>& to) const {
    const AttentionParams& p = rows.p;
    read_block<A>({sums, DTypeOf<A>::value, 1, kRows}, rows.count, p.value_size, staging, pitch);
    for (int i = 0; i < rows.count; ++i) {
      const FinishedRow<A> row = finish_row(p, rows.in, rows.h, rows.first + i, max_score[i], total[i], to.lse);
      A* values = staging + i * pitch;
      if (row.factor == 0) {
        fill<A>(values, pitch, 0);
      } else {
        scale_values(values, pitch, row.factor);
      }
      const i64 at = row_offset(p, p.out, rows.h, rows.first + i);
      write_row(values, p.value_size, advance(to.out, p.out.dtype, at), p.out.dtype);
      if (p.remainder) {
        with_storage_type<A>(p.out.dtype, [&]<typename T>(T) {
          for_lanes<A>(p.value_size, [=, out = static_cast<const T*>(to.out) + at](i64 d, auto count) BT_INLINE {
            store(static_cast<T*>(to.remainder) + at + d, load(values + d) - load(out + d, count), count);
          });
        });
      }
      if (!p.statistics) continue;
      A* pair = to.statistics + 2 * row_number(p, rows.h, rows.first + i);
      pair[0] = row.max_score;
      pair[1] = row.total == 0 ? 0 : 1 / row.total;
    }
  }
};

template <typename A>
void attend(const AttentionParams& p, const AttentionInputs& in, const Head& h, i64 first_row, int count,
            const Outputs<A>& to) {
  const Features<A> qk(p.head_size, p.q.dtype, p.k.dtype);
  const i64 v_pitch = round_up(p.value_size, kLanes<A>), memory_size = RowBlock<A>::memory_size(p, qk);
  const Scratch<A> memory(count * memory_size), sums(count * p.value_size * kRows), scores(2 * kKeys * kRows);
  const Scratch<A> keys(kRows * max(qk.pitch, v_pitch)), values(kKeys * v_pitch);
  std::optional<OnlineSoftmax<A>> blocks[kMaxBlocks];
  for (int n = 0; n < count; ++n) {
    blocks[n].emplace(RowBlock<A>(p, in, h, first_row + n * kRows), sums + n * p.value_size * kRows);
    blocks[n]->rows.read(qk, memory + n * memory_size, keys);
  }

  // Tiles start at multiples of kKeys, so a block's sums do not depend on which other blocks share its task.
  const i64 end = blocks[count - 1]->rows.reach.end;
  for (i64 tile = blocks[0]->rows.reach.begin / kKeys * kKeys; tile < end; tile += kKeys) {
    const int size = int(min<i64>(kKeys, end - tile));
    u64 seen = 0;
    for (int n = 0; n < count; ++n) {
      blocks[n]->rows.find_visible(tile, size, blocks[n]->visible);
      seen |= blocks[n]->visible.any << blocks[n]->visible.skipped;
    }
    if (!seen) continue;
    // Only from the first key that is seen to the last, since the pages of others may not exist.
    const int skipped = __builtin_ctzll(seen), needed = 64 - __builtin_clzll(seen) - skipped;
    for_runs(p, in, h, tile + skipped, needed, [&](i64 j, i64 n, Slot slot) BT_INLINE {
      qk.read_keys(key_block(in.k, p.k, h, slot), n, keys + (skipped + j) * qk.pitch);
      read_block<A>(key_block(in.v, p.v, h, slot), n, p.value_size, values + (skipped + j) * v_pitch, v_pitch);
    });
    zero_unseen<A>(values + skipped * v_pitch, v_pitch, needed, seen >> skipped);

    for (int n = 0; n < count; ++n) {
      OnlineSoftmax<A>& block = *blocks[n];
      const Visibility& visible = block.visible;
      if (visible.count == 0) continue;
      block.rows.score(qk, keys + visible.skipped * qk.pitch, tile + visible.skipped, visible, scores, nullptr);
      block.softmax_step(scores, visible.count);
      if (p.dropout_bits > 0) {
        A* factors = scores + kKeys * kRows;
        block.rows.dropout_factors(tile + visible.skipped, visible.count, factors);
        block.rows.for_scores(
            visible.count, [&](i64 at, int) BT_INLINE { store(scores + at, load(scores + at) * load(factors + at)); });
      }
      multiply<A>({p.value_size, block.rows.count, visible.count, values + visible.skipped * v_pitch, 1, v_pitch,
                   scores, kRows, block.sums, kRows, true});
    }
  }
  for (int n = 0; n < count; ++n) blocks[n]->finish(keys, v_pitch, to);
}

}  // namespace

void attend_tiled(const AttentionParams& p, BT_ATTENTION_INPUTS, void* out, void* lse, void* statistics,
                  void* remainder) {
  const AttentionInputs in = BT_GATHER_INPUTS;
  const i64 heads = p.batch * p.kv_heads, blocks = ceil_div(p.queries * p.group, kRows);
  int together = kMaxBlocks;
  while (together > 1 && heads * ceil_div(blocks, together) < 8 * thread_count()) together /= 2;
  const i64 tasks = ceil_div(blocks, together);
  const i64 cost = min<i64>(p.queries * p.group, together * kRows) * (p.keys + kKeys);
  with_arithmetic_type(p.q.dtype, [&]<typename A>(A) {
    // A head's tasks follow each other, so that its keys stay in cache. The last sees the most, and goes first.
    parallel_tasks(heads * tasks, cost, [&](i64 task) {
      const Head h = head_of(p, in, task / tasks / p.kv_heads, task / tasks % p.kv_heads);
      const i64 first = (tasks - 1 - task % tasks) * together, rest = ceil_div(h.queries * p.group, kRows) - first;
      if (rest > 0 && !(p.decodes && has_few_rows(p, h.queries)))
        attend<A>(p, in, h, first * kRows, int(min<i64>(rest, together)),
                  {out, lse, static_cast<A*>(statistics), remainder});
    });
  });
}

}  // namespace bt::cpu::BT_ISA
