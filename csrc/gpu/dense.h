// The dense path of the memory-bound kernels: aligned rows of whole packs, in a dtype that is a template argument. A
// thread issues all its loads before it needs one, and keeps its share of a row in the registers between passes.
#pragma once
#include "gpu/rows.h"

namespace bt {
namespace gpu {

BT_CONST int kMaxHeldWidth = kRowThreads * kHeldPacks * kPack;

// Whether every row of a tensor starts on a 16-byte boundary, and is whole packs.
BT_FN bool is_dense(BT_CONSTANT Operand& t, i64 width) {
  return t.vectorizable && ((t.stride[0] | t.stride[1] | t.stride[2] | width) & (kPack - 1)) == 0;
}

template <typename T>
BT_FN RawPack load_dense(BT_GLOBAL const T* from) {
  RawPack raw = {};
  BT_UNROLL
  for (int part = 0; part < int(sizeof(T)) / 2; ++part) {
    touch((BT_GLOBAL const Words*)from + part, 16);
    set_words(raw, part, ((BT_GLOBAL const Words*)from)[part]);
  }
  return raw;
}

template <typename T>
BT_FN void store_dense(BT_GLOBAL T* to, Pack pack) {
  const RawPack raw = round_to(DTypeOf<T>::value, pack);
  BT_UNROLL
  for (int part = 0; part < int(sizeof(T)) / 2; ++part) {
    touch((BT_GLOBAL Words*)to + part, 16);
    ((BT_GLOBAL Words*)to)[part] = words_of(raw, part);
  }
}

// A thread's share of a row of at most kMaxHeldWidth. The packs that it lacks are zeros.
template <typename T>
struct Held {
  RawPack raw[kHeldPacks];
};

BT_FN int held_column(Row row, int i) { return row.first + i * row.jump; }
BT_FN bool is_held(Row row, int i) { return held_column(row, i) < int(row.width); }

BT_FN u32 column_or_first(Row row, int i) { return is_held(row, i) ? held_column(row, i) : 0; }

// The row starts at element `start`.
template <typename T>
BT_FN Held<T> hold(BT_GLOBAL const void* data, i64 start, Row row) {
  Held<T> held = {};
  BT_UNROLL
  for (int i = 0; i < kHeldPacks; ++i) {
    if (is_held(row, i)) held.raw[i] = load_dense((BT_GLOBAL const T*)data + start + u32(held_column(row, i)));
  }
  return held;
}

// The same, with the row's first pack for those that it lacks. Called under one condition, the loads stay together,
// where ptxas would move each with a condition of its own down to its first use.
template <typename T>
BT_FN Held<T> hold_or_repeat(BT_GLOBAL const void* data, i64 start, Row row) {
  Held<T> held;
  BT_UNROLL
  for (int i = 0; i < kHeldPacks; ++i)
    held.raw[i] = load_dense((BT_GLOBAL const T*)data + start + column_or_first(row, i));
  return held;
}

template <typename T>
BT_FN Pack nth_held(BT_LOCAL const Held<T>& held, int i) {
  return unpack(held.raw[i], DTypeOf<T>::value);
}

template <typename T>
BT_FN void store_held(BT_GLOBAL void* data, i64 start, Row row, int i, Pack pack) {
  if (is_held(row, i)) store_dense((BT_GLOBAL T*)data + start + u32(held_column(row, i)), pack);
}

// A weight or a bias has one value for each column, in T or float32. It stays in the cache, so it is read where it is
// used. A thread that lacks pack i reads the first.
template <typename T>
BT_FN Pack load_weights(BT_GLOBAL const void* data, DType dtype, Row row, int i, float if_absent) {
  if (dtype == kAbsent) return splat(if_absent);
  const u32 column = column_or_first(row, i);
  if (sizeof(T) == 4 || dtype == kF32) return unpack(load_dense((BT_GLOBAL const float*)data + column), kF32);
  return unpack(load_dense((BT_GLOBAL const T*)data + column), DTypeOf<T>::value);
}

BT_FN bool suits_as_weights(DType dtype, int vectorizable, DType of_rows) {
  return dtype == kAbsent || (vectorizable && (dtype == of_rows || dtype == kF32));
}

}  // namespace gpu
}  // namespace bt
