// Reading blocks on a GPU, eight values at a time, by 2-byte loads: that is all the alignment a block has.
#pragma once
#include "common/blocks.h"
#include "gpu/memory.h"

namespace bt {
namespace gpu {

BT_FN u32 two_bytes(BT_GLOBAL const u8* from) {
  touch(from, 2);
  return *(BT_GLOBAL const u16*)from;
}

BT_FN u32 four_bytes(BT_GLOBAL const u8* from) { return two_bytes(from) | two_bytes(from + 2) << 16; }
BT_FN float half_at(BT_GLOBAL const u8* from) { return widen(f16(u16(two_bytes(from)))); }
// The float 2^23 + byte i of the word, which saves a conversion.
BT_FN float biased_byte(u32 word, int i) { return math::from_bits(permute_bytes(word, 0x4b000000u, 0x7440 + i)); }
BT_FN float signed_byte(u32 word, int i) { return float(int(word << (24 - 8 * i)) >> 24); }

// Codes i to i + 3 of group g, a byte each.
BT_FN u32 four_codes(QType type, BT_GLOBAL const u8* block, int g, int i) {
  BT_GLOBAL const u8* low = block + codes_at(type);
  BT_GLOBAL const u8* upper = block + upper_bits_at(type);
  if (type == kQ8_0) return four_bytes(low + i) ^ 0x80808080u;
  if (type == kQ6_K) {
    return (four_bytes(low + g / 4 * 64 + g % 2 * 32 + i) >> g % 4 / 2 * 4 & 0x0f0f0f0fu) |
           (four_bytes(upper + g / 4 * 32 + i) >> g % 4 * 2 & 0x03030303u) << 4;
  }
  const bool large = type >= kQ4_K;
  const u32 codes = four_bytes(low + (large ? g / 2 * 32 + i : i % 16)) >> (large ? g % 2 : i / 16) * 4 & 0x0f0f0f0fu;
  if (code_bits(type) == 4) return codes;
  // The product moves four neighbouring bits to four bytes.
  const u32 fifth = large ? four_bytes(upper + i) >> g : (four_bytes(upper) >> i & 15u) * 0x00204081u;
  return codes | (fifth & 0x01010101u) << 4;
}

BT_FN Pack dequantize_pack(QType type, BT_GLOBAL const u8* row, i64 column) {
  const bool large = type >= kQ4_K;
  BT_GLOBAL const u8* block = row + (column >> (large ? 8 : 5)) * block_bytes(type);
  BT_GLOBAL const u8* s = block + scales_at(type);
  const int g = large ? int(column >> 5) & 7 : 0, i = int(column) & 31;
  float scale = half_at(block + d_at(type)), group_min = has_min(type) ? half_at(block + 2) : 0.0f;
  if (type == kQ6_K) {
    scale *= signed_byte(two_bytes(s + 2 * g), i / 16);
  } else if (large) {
    const SixBitScales six = unpack_scales(four_bytes(s), four_bytes(s + 4), four_bytes(s + 8));
    scale *= signed_byte(g < 4 ? six.s[0] : six.s[1], g % 4);
    group_min *= -signed_byte(g < 4 ? six.t[0] : six.t[1], g % 4);
  }
  Pack pack;
  BT_UNROLL
  for (int part = 0; part < 2; ++part) {
    const u32 codes = four_codes(type, block, g, i + 4 * part);
    BT_UNROLL
    for (int j = 0; j < 4; ++j) {
      const float code = biased_byte(codes, j) - float(8388608 + code_zero(type));
      pack.v[4 * part + j] = code * scale + group_min;
    }
  }
  return pack;
}

// Eight values of a packed matrix, without an int8 one's scale; zeros past its edges. `type` is its type.
BT_FN Pack load_packed(QType type, BT_CONSTANT Packed& w, BT_GLOBAL const u8* data, i64 row, i64 column) {
  Pack pack = splat(0.0f);
  if (row >= w.rows || column >= w.columns) return pack;
  if (type != kInt8) return dequantize_pack(type, data + row * w.stride, column);
  BT_GLOBAL const u8* from = data + row * w.stride + column;
  u64 bytes = 0;
  if (w.vectorizable && column + kPack <= w.columns) {
    touch(from, 8);
    bytes = *(BT_GLOBAL const u64*)from;
  } else {
    for (int i = 0; i < kPack && column + i < w.columns; ++i) {
      touch(from + i, 1);
      bytes |= u64(from[i]) << 8 * i;
    }
  }
  BT_UNROLL
  for (int i = 0; i < kPack; ++i) pack.v[i] = signed_byte(u32(bytes >> i / 4 * 32), i % 4);
  return pack;
}

}  // namespace gpu
}  // namespace bt
