// What the CPU attention kernels share.
#pragma once
#include "cpu/gemm.h"
#include "cpu/lanes.h"
#include "ops/attention/flash.h"
#include "ops/attention/number_cpu.h"

namespace bt::cpu::BT_ISA {

BT_FN Slot key_slot(const AttentionParams& p, const AttentionInputs& in, const Head& h, i64 key) {
  return slot_of(p.pages, in.block_table, h.b, h.first_key + key);
}

// A head's keys or values, as [keys, size], from some slot on.
BT_FN Block key_block(const void* data, const Operand& t, const Head& h, Slot slot) {
  return {advance(data, t.dtype, offset(t, slot.block, slot.row, h.index)), t.dtype, t.stride[1], 1};
}

// How many of `count` keys, from this slot on, lie in its block.
BT_FN i64 keys_in_block(const AttentionParams& p, Slot slot, i64 count) {
  return is_paged(p.pages) ? min(count, p.pages.block_size - slot.row) : count;
}

// Calls body(j, n, slot) for each run of n keys that lie one after another, from key first + j on.
template <typename Body>
BT_FN void for_runs(const AttentionParams& p, const AttentionInputs& in, const Head& h, i64 first, i64 count,
                    Body&& body) {
  for (i64 j = 0, n; j < count; j += n) {
    const Slot slot = key_slot(p, in, h, first + j);
    n = keys_in_block(p, slot, count - j);
    body(j, n, slot);
  }
}

// A row's softmax, once all its keys are in. A weight is exp(score - max_score) / total.
template <typename A>
struct FinishedRow {
  A max_score, total;
  A factor;  // takes the weighted values to the result; 0 for a row that saw no key
};

// Adds the sink, and writes the log-sum-exp.
template <typename A>
inline FinishedRow<A> finish_row(const AttentionParams& p, const AttentionInputs& in, const Head& h, int row,
                                 A max_score, A total, void* lse) {
  A rescale = total == 0 ? 0 : 1;
  if (p.sinks.dtype != kAbsent) {
    const A sink = read_number<A>(in.sinks, p.sinks.dtype, query_head(p, h, row) * p.sinks.step);
    if (sink > max_score) {
      rescale *= A(__builtin_exp(max_score - sink));
      total = total * rescale + 1;
      max_score = sink;
    } else if (sink != -kInfinity<A>) {
      total += A(__builtin_exp(sink - max_score));
    }
  }
  if (p.lse.dtype != kAbsent)
    static_cast<A*>(lse)[row_offset(p, p.lse, h, row)] =
        total == 0 ? -kInfinity<A> : A(max_score + __builtin_log(total));
  if (total == 0) return {0, 0, 0};
  return {max_score, total, rescale / total};
}

template <typename A>
BT_FN void scale_values(A* values, i64 n, A factor) {
  for (i64 i = 0; factor != 1 && i < n; i += kLanes<A>) store(values + i, load(values + i) * Vec<A>(factor));
}

// Some rows of a tensor like q, times a factor, each zero-padded to `pitch`, which is a whole number of vectors.
template <typename A>
inline void read_rows(const AttentionParams& p, const void* data, const Operand& t, const Head& h, int first, int count,
                      int size, A factor, A* to, i64 pitch) {
  for (int i = 0; i < min(count, p.group); ++i) {
    const Block from = {advance(data, t.dtype, row_offset(p, t, h, first + i)), t.dtype, t.stride[1], 1};
    read_block(from, ceil_div(count - i, p.group), size, to + i * pitch, pitch * p.group);
  }
  scale_values(to, count * pitch, factor);
}

// Those rows' bias for some keys, laid out in the same way.
template <typename A>
inline void read_bias(const AttentionParams& p, const AttentionInputs& in, const Head& h, int first, int count,
                      i64 first_key, i64 keys, A* to, i64 pitch) {
  for (int i = 0; i < min(count, p.group); ++i) {
    const void* corner = advance(in.bias, p.bias.dtype, score_offset(p, p.bias, h, first + i, first_key));
    read_block({corner, p.bias.dtype, p.bias.stride[2], p.bias.step}, ceil_div(count - i, p.group), keys,
               to + i * pitch, pitch * p.group);
  }
}

template <typename A>
inline void apply_softcap(const AttentionParams& p, A* scores, i64 n) {
  const A cap = value_of<A>(p.softcap);
  for (i64 i = 0; cap > 0 && i < n; i += kLanes<A>)
    store(scores + i, Vec<A>(cap) * math::tanh(load(scores + i) / Vec<A>(cap)));
}

// Bit j is set where the mask keeps key first + j for a row, for j below count.
inline u64 kept_keys(const AttentionParams& p, const AttentionInputs& in, const Head& h, int row, i64 first,
                     int count) {
  if (p.mask.dtype == kAbsent) return (u64(1) << count) - 1;
  const u8* bytes = in.mask + score_offset(p, p.mask, h, row, first);
  u64 bits = 0;
  int j = 0;
  for (u64 eight; p.mask.step == 1 && j + 8 <= count; j += 8) {
    std::memcpy(&eight, bytes + j, 8);
    bits |= (eight * 0x0102040810204080) >> 56 << j;  // gathers the low bit of each byte
  }
  for (; j < count; ++j) bits |= u64(bytes[j * p.mask.step] != 0) << j;
  return bits;
}

// Keys that no row sees may hold NaN, which a weight of 0 would let through.
template <typename A>
inline void zero_unseen(A* tile, i64 pitch, int count, u64 seen) {
  for (u64 rest = ~seen & ((u64(1) << count) - 1); rest; rest &= rest - 1)
    fill<A>(tile + __builtin_ctzll(rest) * pitch, pitch, 0);
}

}  // namespace bt::cpu::BT_ISA
