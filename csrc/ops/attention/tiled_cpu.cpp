// Many rows: bound by arithmetic. Everything is held transposed, with rows along the lanes. The softmax then
// needs no sum across lanes, K and V are broadcast as they lie, and any head size fills the vectors.
#include "ops/attention/softmax_cpu.h"

namespace bt::cpu::BT_ISA {
namespace {

constexpr i64 kRows = 64, kKeys = 8 * kTileRows;

// One task: up to kRows rows of one key head.
template <typename A>
struct RowBlock {
  using V = Vec<A>;

  const AttentionParams& p;
  const u8* mask;
  const i64 b, head, length;
  const int first_row, rows;
  const i64 lanes = round_up(rows, kLanes<A>);
  alignas(64) A peak[kRows] = {}, total[kRows] = {};

  KeyRange seen_by(int first, int last) const {
    return visible_keys(p, length, (first_row + first) / p.group, (first_row + last) / p.group);
  }

  void hide(A* scores, i64 first, i64 keys) const {
    alignas(64) A begin[kRows] = {}, end[kRows] = {};  // counted from the tile's first key
    for (int row = 0; row < rows; ++row) {
      const KeyRange seen = seen_by(row, row);
      begin[row] = A(seen.begin - first);
      end[row] = A(seen.end - first);
    }
    for (i64 j = 0; j < keys; ++j) {
      const V key(is_kept(p, mask, b, first + j) ? A(j) : kInfinity<A>);
      for (i64 i = 0; i < lanes; i += kLanes<A>) {
        A* at = scores + j * kRows + i;
        store(at, math::select((key >= load(begin + i)) & (key < load(end + i)), load(at), V(-kInfinity<A>)));
      }
    }
  }

  // Turns scores into weights, and brings the running sums to the same peak.
  void weigh(A* scores, i64 keys, A* sums) {
    for (i64 i = 0; i < lanes; i += kLanes<A>) {
      const V before = load(peak + i);
      V top = before;
      for (i64 j = 0; j < keys; ++j) top = larger(top, load(scores + j * kRows + i));
      const V shift = math::select(top == V(-kInfinity<A>), V(0), top);
      V added(0);
      for (i64 j = 0; j < keys; ++j) {
        const V weights = math::exp_of_negative(load(scores + j * kRows + i) - shift);
        store(scores + j * kRows + i, weights);
        added = added + weights;
      }
      const V shrink = math::exp_of_negative(before - shift);
      store(peak + i, top);
      store(total + i, math::fma(load(total + i), shrink, added));
      for (i64 d = 0; d < p.value_size; ++d) store(sums + d * kRows + i, load(sums + d * kRows + i) * shrink);
    }
  }

  void run(const void* q, const void* k, const void* v, void* out) {
    constexpr DType kArithmetic = DTypeOf<A>::value;
    const i64 k_pitch = round_up(p.head_size, kLanes<A>), v_pitch = round_up(p.value_size, kLanes<A>);
    const Scratch<A> queries(p.head_size * kRows), sums(p.value_size * kRows), scores(kKeys * kRows);
    const Scratch<A> tile(greater(kRows, kKeys) * greater(k_pitch, v_pitch));
    for (int row = 0; row < rows; ++row) read_query<A>(p, q, b, head, first_row + row, tile + row * k_pitch);
    read_block<A>({tile, kArithmetic, 1, k_pitch}, p.head_size, rows, queries, kRows);
    fill<A>(sums, p.value_size * kRows, 0);
    fill<A>(peak, kRows, -kInfinity<A>);

    const KeyRange any = seen_by(0, rows - 1), all = {seen_by(rows - 1, rows - 1).begin, seen_by(0, 0).end};
    for (i64 first = any.begin; first < any.end; first += kKeys) {
      const i64 keys = lesser(kKeys, any.end - first);
      i64 kept = keys;
      for (i64 j = 0; mask && j < keys; ++j) kept -= !is_kept(p, mask, b, first + j);
      if (kept == 0) continue;

      read_block<A>(head_block(k, p.k, b, first, head), keys, p.head_size, tile, k_pitch);
      multiply<A>({keys, rows, p.head_size, tile, k_pitch, 1, queries, kRows, scores, kRows, false});
      for (i64 j = 0; p.softcap.value > 0 && j < keys; ++j) apply_softcap<A>(p, scores + j * kRows, lanes);
      if (kept < keys || first < all.begin || first + keys > all.end) hide(scores, first, keys);
      weigh(scores, keys, sums);
      read_values<A>(p, v, mask, b, head, first, keys, tile, v_pitch);
      multiply<A>({p.value_size, rows, keys, tile, 1, v_pitch, scores, kRows, sums, kRows, true});
    }

    read_block<A>({sums, kArithmetic, 1, kRows}, rows, p.value_size, tile, v_pitch);
    for (int row = 0; row < rows; ++row) {
      A* values = tile + row * v_pitch;
      const V inverse(total[row] == 0 ? 0 : 1 / total[row]);
      for (i64 i = 0; i < v_pitch; i += kLanes<A>)
        store(values + i, total[row] == 0 ? V(0) : load(values + i) * inverse);
      write_row(values, p.value_size, advance(out, p.out.dtype, row_offset(p, p.out, b, head, first_row + row)),
                p.out.dtype);
    }
  }
};

}  // namespace

void attend_tiled(const AttentionParams& p, const void* q, const void* k, const void* v, const void* lengths,
                  const u8* mask, void* out) {
  const i64 rows = p.queries * p.group, blocks = ceil_div(rows, kRows);
  with_arithmetic_type(p.q.dtype, [&]<typename A>(A) {
    // A head's blocks follow each other, so that its keys stay in cache; the last sees the most and goes
    // first.
    parallel_tasks(p.batch * p.kv_heads * blocks, kGrain, [&](i64 task) {
      const i64 first = (blocks - 1 - task % blocks) * kRows, head = task / blocks % p.kv_heads,
                b = task / blocks / p.kv_heads;
      RowBlock<A>{p, mask, b, head, read_index(lengths, p.lengths, b), int(first), int(lesser(kRows, rows - first))}
          .run(q, k, v, out);
    });
  });
}

}  // namespace bt::cpu::BT_ISA
