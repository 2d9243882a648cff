// Reading blocks on a GPU.
#pragma once
#include "gpu/memory.h"
#include "ops/quant/decoder.h"

namespace bt {
namespace gpu {

// The float 2^23 + byte i of the word, which saves a conversion.
BT_FN float biased_byte(u32 word, int i) { return math::from_bits(permute_bytes(word, 0x4b000000u, 0x7440 + i)); }
BT_FN float signed_byte(u32 word, int i) { return float(int(word << (24 - 8 * i)) >> 24); }

// The arithmetic of a decoder's source.
struct ScalarArithmetic {
  typedef u32 Word;
  typedef float Real;

  static BT_FN float from_int(u32 word) { return float(int(word)); }
  static BT_FN float from_half(u32 word) { return widen(f16(u16(word))); }
  static BT_FN float from_bits(u32 word) { return math::from_bits(word); }
  static BT_FN u32 entry(BT_CONSTANT BookEntry* book, u32 index) { return book[index]; }

  // A permutation picks from eight bytes, by the low three bits of a nibble. The fourth picks between two of those.
  static BT_FN u32 look_up(Levels levels, u32 indices) {
    const u32 nibbles = permute_bytes(indices | indices >> 4, 0, 0x4420), low = nibbles & 0x7777u;
    return permute_bytes(permute_bytes(levels.word[0], levels.word[1], low),
                         permute_bytes(levels.word[2], levels.word[3], low), 0x3210u | (nibbles >> 1 & 0x4444u));
  }
};

// A block in global memory. It is at an even address, unless its size is odd.
template <QType kType>
struct GlobalBlock {
  typedef ScalarArithmetic Arithmetic;

  BT_GLOBAL const u8* data;

  static BT_FN u32 byte(BT_LOCAL const GlobalBlock& s, int at) {
    touch(s.data + at, 1);
    return s.data[at];
  }

  static BT_FN u32 two_bytes(BT_LOCAL const GlobalBlock& s, int at) {
    if (block_bytes(kType) % 2) return byte(s, at) | byte(s, at + 1) << 8;
    touch(s.data + at, 2);
    return *(BT_GLOBAL const u16*)(s.data + at);
  }

  static BT_FN u32 word(BT_LOCAL const GlobalBlock& s, int at) { return two_bytes(s, at) | two_bytes(s, at + 2) << 16; }
};

// Eight values of a row, from a multiple of eight on.
template <QType kType>
BT_FN Pack dequantize_pack(BT_GLOBAL const u8* row, i64 column) {
  typedef Decoder<kType, GlobalBlock<kType>> D;
  GlobalBlock<kType> block;
  block.data = row + u64(column) / block_values(kType) * block_bytes(kType);
  const int g = u32(column) % block_values(kType) / kGroupSize, i = u32(column) % kGroupSize / 4;
  const float scale = D::scale(block, g, i / 4), group_min = D::min(block, g, i / 4);
  Pack pack;
  BT_UNROLL
  for (int part = 0; part < 2; ++part) {
    const u32 codes = D::codes(block, g, (i & 6) + part);
    BT_UNROLL
    for (int j = 0; j < 4; ++j) {
      const float code = biased_byte(codes, j) - float(8388608 + format_of(kType).zero);
      pack.v[4 * part + j] = code * scale + group_min;
    }
  }
  return pack;
}

// The same for a type that is known only now. A kernel for the tuned types leaves out the code of the others.
template <bool kAnyType>
BT_FN Pack dequantize_pack_of(QType type, BT_GLOBAL const u8* row, i64 column) {
#define BT_CASE(name) \
  case k##name: return dequantize_pack<k##name>(row, column);
  if (kAnyType) {
    switch (type) {
      BT_OTHER_TYPES(BT_CASE)
      default: break;
    }
  }
  switch (type) {
    BT_TUNED_TYPES(BT_CASE)
    default: return splat(0.0f);
  }
#undef BT_CASE
}

// Eight values of an int8 matrix, without its scale, and with zeros past the end of the row.
BT_FN Pack load_int8(BT_CONSTANT Packed& w, BT_GLOBAL const u8* data, i64 row, i64 column) {
  BT_GLOBAL const u8* from = data + row * w.stride + column;
  u64 bytes = 0;
  if (w.alignment >= 8 && column + kPack <= w.columns) {
    touch(from, 8);
    bytes = *(BT_GLOBAL const u64*)from;
  } else {
    for (int i = 0; i < kPack && column + i < w.columns; ++i) {
      touch(from + i, 1);
      bytes |= u64(from[i]) << 8 * i;
    }
  }
  Pack pack;
  BT_UNROLL
  for (int i = 0; i < kPack; ++i) pack.v[i] = signed_byte(u32(bytes >> i / 4 * 32), i % 4);
  return pack;
}

// What a kernel knows of its matrix's type: a QType, or one of these.
BT_CONST int kTunedOrInt8 = -1, kAnyQType = -2;

// Eight values of a packed matrix, without an int8 one's scale; zeros past its edges.
template <int kKnown>
BT_FN Pack load_packed(BT_CONSTANT Packed& w, BT_GLOBAL const u8* data, i64 row, i64 column) {
  if (row >= w.rows || column >= w.columns) return splat(0.0f);
  if ((kKnown < 0 ? int(w.type) : kKnown) == kInt8) return load_int8(w, data, row, column);
  if (kKnown < 0) return dequantize_pack_of<kKnown == kAnyQType>(w.type, data + row * w.stride, column);
  return dequantize_pack<QType(kKnown < 0 ? 0 : kKnown)>(data + row * w.stride, column);
}

}  // namespace gpu
}  // namespace bt
