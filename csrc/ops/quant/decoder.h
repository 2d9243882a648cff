// The decoder of each GGUF type, for the CPU and the GPU alike. It works on words of four bytes, which a source S reads
// from a block with the static functions word(s, at), two_bytes(s, at) and byte(s, at). A word is in step with
// codes_at. S::Arithmetic has the types Word and Real: a u32 and a float on a GPU, and on the CPU vectors with a block
// in each lane. It also has
//
//   from_int(w), from_half(w), from_bits(w)   the float that a signed word, its low float16 or its bits stand for
//   look_up(levels, w)                        each byte of w, from 0 to 15, replaced by that level
//   entry(book, w)                            book[w]
//
// The blocks, part by part. d and m are float16, and s and t are integers for each group or for each half of one.
//
//   Q4_0     d, 16 bytes of nibbles: the low ones are values 0 to 15                    scale d
//   Q4_1     d, m, nibbles                                                              scale d, min m
//   Q5_0     d, 32 fifth bits, nibbles                                                  as Q4_0
//   Q5_1     d, m, 32 fifth bits, nibbles                                               as Q4_1
//   Q8_0     d, 32 signed bytes                                                         scale d
//   Q2_K     16 bytes of s and t, 64 of two-bit codes, d, m                             scale d s, min -m t
//   Q3_K     32 bytes of third bits, 64 of two-bit codes, 12 of six-bit s, d            scale d (s - 32)
//   Q4_K     d, m, 12 bytes of six-bit s and t, 128 of nibbles                          scale d s, min -m t
//   Q5_K     as Q4_K, with 32 bytes of fifth bits before the nibbles
//   Q6_K     128 bytes of nibbles, 64 of upper bits, 16 signed s, d                     scale d s
//   IQ4_NL   as Q4_0, with nibbles that pick levels
//   IQ4_XS   d, 2 bytes of upper and 4 of lower bits of s, nibbles as IQ4_NL's          scale d (s - 32)
//   MXFP4    an exponent e, nibbles that are E2M1 floats                                scale 2^(e - 127)
//   NVFP4    four E4M3 scales, and for each 8 bytes of E2M1 nibbles
//   IQ1_S    d, 32 indices, and for each group 12 upper bits, s, and a shift's sign     scale d (2 s + 1)
//   IQ1_M    32 indices, 16 bytes of upper bits and shifts' signs, 8 of s and d         as IQ1_S
//   IQ2_XXS  d, and for each group 4 indices, 4 x 7 signs, s                            scale d (2 s + 1) / 8
//   IQ2_XS   d, 32 times a nine-bit index and 7 signs, 8 bytes of s                     as IQ2_XXS
//   IQ2_S    d, 32 indices, 32 bytes of signs, 8 of upper bits, 8 of s                  as IQ2_XXS
//   IQ3_XXS  d, 64 indices, and for each group 4 x 7 signs, s                           scale d (2 s + 1) / 4
//   IQ3_S    d, 64 indices, 8 bytes of upper bits, 32 of signs, 4 of s                  scale d (2 s + 1)
//   TQ1_0    48 bytes of five ternary digits, 4 of four, d                              scale d
//   TQ2_0    64 bytes of two-bit codes, d                                               scale d
#pragma once
#include "common/blocks.h"
#include "ops/quant/code_books.h"

namespace bt {

// Sixteen codes.
struct Levels {
  u32 word[4];
};

BT_FN constexpr u32 four_levels(int zero, int a, int b, int c, int d) {
  return u32(zero + a) | u32(zero + b) << 8 | u32(zero + c) << 16 | u32(zero + d) << 24;
}

// Eight magnitudes, and then their negatives.
BT_FN constexpr Levels signed_levels(int zero, int a, int b, int c, int d, int e, int f, int g, int h) {
  return {{four_levels(zero, a, b, c, d), four_levels(zero, e, f, g, h), four_levels(zero, -a, -b, -c, -d),
           four_levels(zero, -e, -f, -g, -h)}};
}

// E2M1's values are doubled here, and IQ1's, which are -1, 0 and 1 shifted up or down by 1/8, are in eighths.
BT_FN constexpr Levels levels_of(QType type) {
  const int zero = format_of(type).zero;
  switch (type) {
    case kIQ4_NL:
    case kIQ4_XS:
      return {{four_levels(zero, -127, -104, -83, -65), four_levels(zero, -49, -35, -22, -10),
               four_levels(zero, 1, 13, 25, 38), four_levels(zero, 53, 69, 89, 113)}};
    case kMXFP4:
    case kNVFP4: return signed_levels(zero, 0, 1, 2, 3, 4, 6, 8, 12);
    case kIQ1_S:
    case kIQ1_M: return {{four_levels(zero, -7, 1, 9, 0), 0, four_levels(zero, -9, -1, 7, 0), 0}};
    case kIQ3_XXS: return signed_levels(zero, 4, 12, 20, 28, 36, 44, 52, 62);
    case kIQ3_S: return signed_levels(zero, 1, 3, 5, 7, 9, 11, 13, 15);
    default: return signed_levels(zero, 8, 25, 43, 0, 0, 0, 0, 0);
  }
}

// Of each byte, the `count` bits from bit `from` on, moved to bit `to`.
template <typename W>
BT_FN W byte_fields(W word, int from, int count, int to = 0) {
  return (from >= to ? word >> (from - to) : word << (to - from)) & (((1u << count) - 1) << to) * 0x01010101u;
}

// The four lowest bits, each to bit `to` of its own byte.
template <typename W>
BT_FN W bits_to_bytes(W word, int to) {
  return (word & 15u) * (0x00204081u << to) & 0x01010101u << to;
}

// The six-bit s, or t, of groups 4 part to 4 part + 3 of Q4_K and Q5_K, a byte each. `early` is the word with those of
// the first four groups, and `late` has the nibbles of the others.
template <typename W>
BT_FN W six_bit_scales(W early, W late, bool of_min, int part) {
  return part == 0 ? byte_fields(early, 0, 6) : byte_fields(late, of_min ? 4 : 0, 4) | byte_fields(early, 6, 2, 4);
}

template <QType kType, typename S>
struct Decoder {
  typedef typename S::Arithmetic A;
  typedef typename A::Word W;
  typedef typename A::Real F;

  // Of half h of group g.
  static BT_FN F scale(BT_LOCAL const S& s, int g, int h) {
    const int j = 2 * g + h;
    switch (kType) {
      case kQ2_K: return half_at(s, 80) * A::from_int(S::byte(s, j) & 15u);
      case kQ3_K: {
        const W six =
            byte_fields(S::word(s, 96 + j / 4 % 2 * 4), j / 8 * 4, 4) | byte_fields(S::word(s, 104), j / 4 * 2, 2, 4);
        return half_at(s, 108) * A::from_int(byte_of(six, j % 4) - 32u);
      }
      case kQ4_K:
      case kQ5_K:
        return half_at(s, 0) * A::from_int(byte_of(six_bit_scales(S::word(s, 4), S::word(s, 12), false, g / 4), g % 4));
      case kQ6_K: return half_at(s, 208) * A::from_int((S::byte(s, 192 + j) ^ 128u) - 128u);
      case kIQ4_XS:
        return half_at(s, 0) *
               A::from_int(((S::word(s, 4) >> 4 * g & 15u) | (S::two_bytes(s, 2) >> 2 * g & 3u) << 4) - 32u);
      case kMXFP4: {
        // 2^(e - 128), which is subnormal for an e of 0 or 1.
        const W e = S::byte(s, 0), normal = e << 23, subnormal = (e + 5u) << 21;
        return A::from_bits((normal > subnormal ? normal : subnormal) - (1u << 23));
      }
      case kNVFP4: {
        const W bits = S::byte(s, j);  // 127 is E4M3's NaN, and reads as 0
        return A::from_half((bits == 127u ? bits ^ bits : bits & 127u) << 7) * 128.0f;
      }
      case kIQ1_S: return half_at(s, 0) * odd(S::two_bytes(s, 34 + 2 * g) >> 12 & 7u) * 0.125f;
      case kIQ1_M: {
        const W low = S::word(s, 48), high = S::word(s, 52);
        const W d = (low >> 12 & 15u) | (low >> 24 & 0xf0u) | (high >> 4 & 0xf00u) | (high >> 16 & 0xf000u);
        return A::from_half(d) * odd(S::two_bytes(s, 48 + j / 4 * 2) >> j % 4 * 3 & 7u) * 0.125f;
      }
      case kIQ2_XXS: return half_at(s, 0) * odd(S::word(s, 6 + 8 * g) >> 28) * 0.125f;
      case kIQ2_XS: return half_at(s, 0) * odd(S::byte(s, 66 + g) >> 4 * h & 15u) * 0.125f;
      case kIQ2_S: return half_at(s, 0) * odd(S::byte(s, 74 + g) >> 4 * h & 15u) * 0.125f;
      case kIQ3_XXS: return half_at(s, 0) * odd(S::word(s, 66 + 4 * g) >> 28) * 0.25f;
      case kIQ3_S: return half_at(s, 0) * odd(S::word(s, 106) >> 4 * g & 15u);
      case kTQ1_0: return half_at(s, 52);
      case kTQ2_0: return half_at(s, 64);
      case kInt8: return F() + 1.0f;
      default: return half_at(s, 0);
    }
  }

  // For a type without one it is -0, which changes no sum.
  static BT_FN F min(BT_LOCAL const S& s, int g, int h) {
    switch (kType) {
      case kQ4_1:
      case kQ5_1: return half_at(s, 2);
      case kQ2_K: return -half_at(s, 82) * A::from_int(S::byte(s, 2 * g + h) >> 4);
      case kQ4_K:
      case kQ5_K:
        return -half_at(s, 2) * A::from_int(byte_of(six_bit_scales(S::word(s, 8), S::word(s, 12), true, g / 4), g % 4));
      default: return -F();
    }
  }

  // Codes 4 i to 4 i + 3 of group g, a byte each.
  static BT_FN W codes(BT_LOCAL const S& s, int g, int i) {
    const int at = format_of(kType).codes_at;
    switch (kType) {
      case kQ4_0:
      case kQ4_1: return nibbles(s, at, i);
      case kQ5_0:
      case kQ5_1: return nibbles(s, at, i) | bits_to_bytes(S::word(s, at - 4) >> 4 * i, 4);
      case kInt8:
      case kQ8_0: return S::word(s, at + 4 * i) ^ 0x80808080u;
      case kQ2_K: return two_bits(s, 16, g, i, 0);
      case kQ3_K: return two_bits(s, 32, g, i, 0) | byte_fields(S::word(s, 4 * i), g, 1, 2);
      case kQ4_K: return byte_fields(S::word(s, 16 + g / 2 * 32 + 4 * i), g % 2 * 4, 4);
      case kQ5_K:
        return byte_fields(S::word(s, 48 + g / 2 * 32 + 4 * i), g % 2 * 4, 4) |
               byte_fields(S::word(s, 16 + 4 * i), g, 1, 4);
      case kQ6_K:
        return byte_fields(S::word(s, g / 4 * 64 + g % 2 * 32 + 4 * i), g % 4 / 2 * 4, 4) | two_bits(s, 128, g, i, 4);
      case kIQ4_NL:
      case kIQ4_XS:
      case kMXFP4: return A::look_up(levels_of(kType), nibbles(s, at + 16 * g, i));
      case kNVFP4:
        return A::look_up(levels_of(kType),
                          byte_fields(S::word(s, at + 16 * g + i / 4 * 8 + i % 2 * 4), i / 2 % 2 * 4, 4));
      case kTQ1_0: {
        // Digit k is of 32 bytes for the first five groups, then of 16, and last of 4.
        const int sixteen = 2 * (g - 5) + i / 4;
        if (g < 5) return ternary_digits(S::word(s, 4 * i), g);
        return sixteen < 5 ? ternary_digits(S::word(s, 32 + i % 4 * 4), sixteen)
                           : ternary_digits(S::word(s, 48), i % 4);
      }
      case kTQ2_0: return two_bits(s, 0, g, i, 0);
      default: return A::look_up(levels_of(kType), book_fields(s, g, i) | bits_to_bytes(signs(s, g, i), 3));
    }
  }

 private:
  static BT_FN F half_at(BT_LOCAL const S& s, int at) { return A::from_half(S::two_bytes(s, at)); }
  static BT_FN W byte_of(W word, int i) { return word >> 8 * i & 255u; }
  static BT_FN F odd(W s) { return A::from_int(s + s + 1u); }

  // 16 bytes hold a group, with its first half in the low nibbles.
  static BT_FN W nibbles(BT_LOCAL const S& s, int at, int i) {
    return byte_fields(S::word(s, at + i % 4 * 4), i / 4 * 4, 4);
  }

  // 32 bytes hold four groups, with the first in the lowest bits.
  static BT_FN W two_bits(BT_LOCAL const S& s, int at, int g, int i, int to) {
    return byte_fields(S::word(s, at + g / 4 * 32 + 4 * i), g % 4 * 2, 2, to);
  }

  // Each byte is a fraction of 256, and this is its digit k in base 3.
  static BT_FN W ternary_digits(W bytes, int k) {
    const u32 power = k == 0 ? 1 : k == 1 ? 3 : k == 2 ? 9 : k == 3 ? 27 : 81, even = 0x00ff00ffu;
    return (((bytes & even) * power & even) * 3u >> 8 & even) | (((bytes >> 8 & even) * power & even) * 3u & ~even);
  }

  static BT_FN W book_entry(BT_LOCAL const S& s, int g, int i) {
    const int eight = 4 * g + i / 2, four = 8 * g + i;  // which of the block's runs of so many values this is
    switch (kType) {
      case kIQ1_S:
        return A::entry(kBookIQ1, S::byte(s, 2 + eight) | (S::two_bytes(s, 34 + 2 * g) >> i / 2 * 3 & 7u) << 8);
      case kIQ1_M:
        return A::entry(kBookIQ1, S::byte(s, eight) | (S::byte(s, 32 + eight / 2) >> eight % 2 * 4 & 7u) << 8);
      case kIQ2_XXS: return A::entry(kBookIQ2_XXS, S::byte(s, 2 + 8 * g + i / 2));
      case kIQ2_XS: return A::entry(kBookIQ2_XS, S::two_bytes(s, 2 + 2 * eight) & 511u);
      case kIQ2_S: return A::entry(kBookIQ2_S, S::byte(s, 2 + eight) | (S::byte(s, 66 + g) >> i / 2 * 2 & 3u) << 8);
      case kIQ3_XXS: return A::entry(kBookIQ3_XXS, S::byte(s, 2 + four));
      default: return A::entry(kBookIQ3_S, S::byte(s, 2 + four) | (S::byte(s, 66 + g) >> i & 1u) << 8);
    }
  }

  // Four fields of the code book's entry, a byte each.
  static BT_FN W book_fields(BT_LOCAL const S& s, int g, int i) {
    const W entry = book_entry(s, g, i);
    if (kType == kIQ3_XXS || kType == kIQ3_S) {
      const W pairs = (entry | entry << 8) & 0x00ff00ffu;
      return (pairs | pairs << 4) & 0x07070707u;
    }
    const W fields = byte_of(entry, i % 2), pairs = fields | fields << 12;
    return (pairs | pairs << 6) & 0x03030303u;
  }

  // Of eight signs, seven are stored, and the number of negative ones is even.
  static BT_FN W with_eighth_sign(W stored) {
    const W seven = stored & 127u, four = seven ^ seven >> 4, two = four ^ four >> 2;
    return seven | ((two ^ two >> 1) & 1u) << 7;
  }

  // The four lowest bits say which values take the upper eight levels.
  static BT_FN W signs(BT_LOCAL const S& s, int g, int i) {
    const int eight = 4 * g + i / 2, part = i % 2 * 4;
    switch (kType) {
      case kIQ1_S: return 0u - (S::two_bytes(s, 34 + 2 * g) >> 15);
      case kIQ1_M: return 0u - (S::byte(s, 32 + eight / 2) >> (eight % 2 * 4 + 3) & 1u);
      case kIQ2_XXS: return with_eighth_sign(S::word(s, 6 + 8 * g) >> i / 2 * 7) >> part;
      case kIQ2_XS: return with_eighth_sign(S::two_bytes(s, 2 + 2 * eight) >> 9) >> part;
      case kIQ2_S: return S::byte(s, 34 + eight) >> part;
      case kIQ3_XXS: return with_eighth_sign(S::word(s, 66 + 4 * g) >> i / 2 * 7) >> part;
      default: return S::byte(s, 74 + eight) >> part;
    }
  }
};

}  // namespace bt
