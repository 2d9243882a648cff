// What the CPU attention kernels share.
#pragma once
#include "cpu/gemm.h"
#include "cpu/lanes.h"
#include "ops/attention/flash.h"

namespace bt::cpu::BT_ISA {

// A head's keys or values, as [keys, size], from some key on.
BT_FN Block key_block(const void* data, const Operand& t, const Head& h, i64 key) {
  return {advance(data, t.dtype, key_offset(t, h, key)), t.dtype, t.stride[1], 1};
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
