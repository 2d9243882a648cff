// GGUF's block formats. A block is one or eight groups of 32 values, and a value is scale (code - zero) + min, with an
// unsigned code. d and m are float16.
//
//   Q4_0  d, 16 bytes of nibbles: the low ones are values 0 to 15           scale d
//   Q4_1  d, m, nibbles                                                     scale d, min m
//   Q5_0  d, 32 fifth bits, nibbles                                         as Q4_0
//   Q5_1  d, m, 32 fifth bits, nibbles                                      as Q4_1
//   Q8_0  d, 32 signed bytes                                                scale d
//   Q4_K  d, m, 12 bytes of six-bit s and t for each group, 128 of nibbles  scale d s, min -m t
//         (32 bytes hold two groups, the first in the low nibbles)
//   Q5_K  as Q4_K, with 32 bytes before the nibbles: bit g is group g's fifth
//   Q6_K  128 bytes of nibbles, 64 of upper bits, a signed s for each 16 values, d    scale d s
//         (each half has 64 and 32 of those bytes; its group j has nibble j / 2 of bytes 32 (j % 2) on, and bits 2j, 2j
//         + 1)
#pragma once
#include "common/portable.h"

namespace bt {

// kInt8 is no GGUF type: plain signed bytes, whose rows have their scales elsewhere.
enum QType : int { kQ4_0, kQ4_1, kQ5_0, kQ5_1, kQ8_0, kQ4_K, kQ5_K, kQ6_K, kInt8 };

BT_CONST int kGroupSize = 32;

BT_FN constexpr int block_groups(QType t) { return t >= kQ4_K ? 8 : 1; }
BT_FN constexpr int block_values(QType t) { return block_groups(t) * kGroupSize; }
BT_FN constexpr int code_bits(QType t) {
  return t == kQ8_0 ? 8 : t == kQ6_K ? 6 : t == kQ5_0 || t == kQ5_1 || t == kQ5_K ? 5 : 4;
}
BT_FN constexpr bool has_min(QType t) { return t == kQ4_1 || t == kQ5_1 || t == kQ4_K || t == kQ5_K; }
BT_FN constexpr int code_zero(QType t) { return has_min(t) ? 0 : 1 << (code_bits(t) - 1); }

// Where the parts of a block start.
BT_FN constexpr int upper_bits_at(QType t) { return t == kQ6_K ? 128 : t >= kQ4_K ? 16 : has_min(t) ? 4 : 2; }
BT_FN constexpr int codes_at(QType t) {
  return t == kQ6_K ? 0 : upper_bits_at(t) + (code_bits(t) == 5 ? 4 * block_groups(t) : 0);
}
BT_FN constexpr int scales_at(QType t) { return t == kQ6_K ? 192 : 4; }
BT_FN constexpr int d_at(QType t) { return t == kQ6_K ? 208 : 0; }
BT_FN constexpr int block_bytes(QType t) {
  return t == kQ6_K ? 210 : codes_at(t) + (t == kQ8_0 ? 32 : 16 * block_groups(t));
}

// The twelve bytes of Q4_K and Q5_K, as three words, to a byte for each group.
struct SixBitScales {
  u32 s[2], t[2];
};

BT_FN SixBitScales unpack_scales(u32 a, u32 b, u32 c) {
  return {{a & 0x3f3f3f3fu, (c & 0x0f0f0f0fu) | (a >> 2 & 0x30303030u)},
          {b & 0x3f3f3f3fu, (c >> 4 & 0x0f0f0f0fu) | (b >> 2 & 0x30303030u)}};
}

// A matrix of packed rows.
struct Packed {
  i64 rows, columns;
  i64 stride;  // in bytes
  QType type;
  int vectorizable;  // every row starts on an 8-byte boundary
};

}  // namespace bt
