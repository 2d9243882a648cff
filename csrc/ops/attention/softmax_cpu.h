// What the CPU attention kernels share.
#pragma once
#include "cpu/gemm.h"
#include "cpu/vec_math.h"
#include "ops/attention/attention.h"

namespace bt::cpu::BT_ISA {

// One key head of one sequence, as [keys, size], from some key on.
BT_FN Block head_block(const void* cache, const Operand& t, i64 b, i64 key, i64 head) {
  return {advance(cache, t.dtype, offset(t, b, key, head)), t.dtype, t.stride[1], 1};
}

// A row of q, times the scale, zero-padded to a whole vector.
template <typename A>
inline void read_query(const AttentionParams& p, const void* q, i64 b, i64 head, int row, A* to) {
  read_block(Block{advance(q, p.q.dtype, row_offset(p, p.q, b, head, row)), p.q.dtype, 0, 1}, 1, p.head_size, to, 0);
  const Vec<A> scale(value_of<A>(p.scale));
  for (int i = 0; i < p.head_size; i += kLanes<A>) store(to + i, load(to + i) * scale);
}

template <typename A>
inline void apply_softcap(const AttentionParams& p, A* scores, i64 n) {
  const A cap = value_of<A>(p.softcap);
  for (i64 i = 0; cap > 0 && i < n; i += kLanes<A>)
    store(scores + i, Vec<A>(cap) * math::tanh(load(scores + i) / Vec<A>(cap)));
}

// A tile of values, with zeros for masked keys, which may hold NaN.
template <typename A>
inline void read_values(const AttentionParams& p, const void* v, const u8* mask, i64 b, i64 head, i64 first, i64 keys,
                        A* to, i64 pitch) {
  read_block(head_block(v, p.v, b, first, head), keys, p.value_size, to, pitch);
  for (i64 j = 0; mask && j < keys; ++j) {
    if (!is_kept(p, mask, b, first + j)) fill<A>(to + j * pitch, pitch, 0);
  }
}

}  // namespace bt::cpu::BT_ISA
