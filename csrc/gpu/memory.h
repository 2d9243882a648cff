// Global memory, in packs of eight consecutive elements: 16-byte accesses where the address allows them,
// single ones at edges and for strided tensors. The dtype is a branch that a whole grid takes alike, and it
// folds away where a kernel passes a constant.
#pragma once
#include "gpu/device.h"

namespace bt {
namespace gpu {

BT_CONST int kPack = 8;

struct Pack {
  float v[kPack];
};

// A pack in its stored dtype. A thread does not wait for a load until it unpacks it, so issue several loads first.
struct RawPack {
  u32 word[kPack];
};

BT_FN Pack splat(float value) { return {{value, value, value, value, value, value, value, value}}; }

BT_FN Pack unpack(RawPack raw, DType dtype) {
  Pack pack;
  if (dtype == kF32) {
    BT_UNROLL
    for (int i = 0; i < kPack; ++i) pack.v[i] = math::from_bits(raw.word[i]);
  } else if (dtype == kBF16) {
    BT_UNROLL
    for (int i = 0; i < kPack; ++i)
      pack.v[i] = math::from_bits(i & 1 ? raw.word[i / 2] & 0xffff0000u : raw.word[i / 2] << 16);
  } else {
    BT_UNROLL
    for (int i = 0; i < kPack; ++i) pack.v[i] = widen(f16(u16(raw.word[i / 2] >> (i & 1) * 16)));
  }
  return pack;
}

BT_FN RawPack round_to(DType dtype, Pack pack) {
  RawPack raw = {};
  if (dtype == kF32) {
    BT_UNROLL
    for (int i = 0; i < kPack; ++i) raw.word[i] = math::bits_of(pack.v[i]);
  } else if (dtype == kBF16) {
    BT_UNROLL
    for (int i = 0; i < kPack; i += 2) raw.word[i / 2] = round_pair(bf16(), pack.v[i], pack.v[i + 1]);
  } else {
    BT_UNROLL
    for (int i = 0; i < kPack; i += 2) raw.word[i / 2] = round_pair(f16(), pack.v[i], pack.v[i + 1]);
  }
  return raw;
}

BT_FN RawPack convert(RawPack raw, DType from, DType to) {
  if (from == to) return raw;
  return round_to(to, unpack(raw, from));
}

// Words 4 part to 4 part + 3.
BT_FN Words words_of(RawPack raw, int part) {
  Words words;
  words.x = raw.word[4 * part];
  words.y = raw.word[4 * part + 1];
  words.z = raw.word[4 * part + 2];
  words.w = raw.word[4 * part + 3];
  return words;
}

BT_FN void set_words(BT_LOCAL RawPack& raw, int part, Words words) {
  raw.word[4 * part] = words.x;
  raw.word[4 * part + 1] = words.y;
  raw.word[4 * part + 2] = words.z;
  raw.word[4 * part + 3] = words.w;
}

// Up to eight elements of a buffer: `count` of them (none if it is not positive), from `first`, `step` apart.
struct Span {
  i64 first, step, count;
  DType dtype;
  int vectorizable;
};

// From `column` on, in the row that starts at element `row` and has `width` columns.
BT_FN Span span(BT_CONSTANT Operand& t, i64 row, i64 column, i64 width) {
  return {row + column * t.step, t.step, width - column, t.dtype, t.vectorizable};
}

// The same, for a tensor whose dtype is known to be T's.
template <typename T>
BT_FN Span span_of(BT_CONSTANT Operand& t, i64 row, i64 column, i64 width) {
  return {row + column * t.step, t.step, width - column, DTypeOf<T>::value, t.vectorizable};
}

BT_FN bool is_wide(Span s) { return s.vectorizable && s.count >= kPack && (s.first & (s.dtype == kF32 ? 3 : 7)) == 0; }

// What the span lacks reads as zero.
BT_FN RawPack load_raw(BT_GLOBAL const void* data, Span s) {
  RawPack raw = {};
  if (is_wide(s)) {
    BT_GLOBAL const Words* from = (BT_GLOBAL const Words*)((BT_GLOBAL const u8*)data + s.first * size_of(s.dtype));
    BT_UNROLL
    for (int part = 0; part < 2; ++part) {
      if (part == 1 && s.dtype != kF32) break;
      touch(from + part, 16);
      set_words(raw, part, from[part]);
    }
  } else if (s.count > 0) {
    BT_GLOBAL const u8* from = (BT_GLOBAL const u8*)data + s.first * size_of(s.dtype);
    BT_UNROLL
    for (int i = 0; i < kPack; ++i, from += s.step * size_of(s.dtype)) {
      if (i >= s.count) break;
      touch(from, size_of(s.dtype));
      if (s.dtype == kF32) {
        raw.word[i] = *(BT_GLOBAL const u32*)from;
      } else {
        raw.word[i / 2] |= u32(*(BT_GLOBAL const u16*)from) << (i & 1) * 16;
      }
    }
  }
  return raw;
}

BT_FN void store_raw(BT_GLOBAL void* data, Span s, RawPack raw) {
  if (s.count <= 0) return;
  BT_GLOBAL u8* to = (BT_GLOBAL u8*)data + s.first * size_of(s.dtype);
  if (is_wide(s)) {
    BT_UNROLL
    for (int part = 0; part < 2; ++part) {
      if (part == 1 && s.dtype != kF32) break;
      touch(to + 16 * part, 16);
      ((BT_GLOBAL Words*)to)[part] = words_of(raw, part);
    }
  } else {
    BT_UNROLL
    for (int i = 0; i < kPack; ++i, to += s.step * size_of(s.dtype)) {
      if (i >= s.count) break;
      touch(to, size_of(s.dtype));
      if (s.dtype == kF32) {
        *(BT_GLOBAL u32*)to = raw.word[i];
      } else {
        *(BT_GLOBAL u16*)to = u16(raw.word[i / 2] >> (i & 1) * 16);
      }
    }
  }
}

BT_FN Pack load(BT_GLOBAL const void* data, Span s) { return unpack(load_raw(data, s), s.dtype); }
BT_FN void store(BT_GLOBAL void* data, Span s, Pack pack) { store_raw(data, s, round_to(s.dtype, pack)); }

BT_FN void copy(BT_GLOBAL const void* from, Span source, BT_GLOBAL void* to, Span target) {
  store_raw(to, target, convert(load_raw(from, source), source.dtype, target.dtype));
}

// For kernels that give each thread one pack of a [rows, width] grid, neighbours in a row to neighbours in a
// warp.
BT_CONST int kFlatThreads = 256;

BT_FN i64 flat_blocks(i64 rows, i64 width) { return ceil_div(rows * ceil_div(width, kPack), kFlatThreads); }

struct Cell {
  i64 row, column;  // the last block has threads whose row is past the end
};

BT_FN Cell flat_cell(Place at, i64 width) {
  i64 flat = at.block * kFlatThreads + at.rank;
  const i64 pack = pop_index(flat, ceil_div(width, kPack));
  return {flat, pack * kPack};
}

}  // namespace gpu
}  // namespace bt
