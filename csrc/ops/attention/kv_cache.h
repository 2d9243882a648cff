#pragma once
#include "cpu/kernel.h"
#include "ops/attention/pages.h"

namespace bt {

// One of the two copies, from [batch, rows, heads, width] to a cache. Packed rows have a batch of 1.
struct AppendOperands {
  i64 width;
  Operand source, cache;
};

struct AppendParams {
  i64 sequences, length, heads, capacity;  // `length` counts the rows of a sequence, or if they are packed, of all
  AppendOperands k, v;
  PerSequence start, offsets;  // the offsets are absent unless the rows are packed
  Pages pages;
};

struct AppendIndices {
  BT_GLOBAL const void *start, *offsets, *block_table;
};

BT_FN bool is_packed(BT_CONSTANT AppendParams& p) { return p.offsets.dtype != kAbsent; }

BT_FN i64 new_rows(BT_CONSTANT AppendParams& p, AppendIndices in, i64 b) {
  return is_packed(p) ? read_index(in.offsets, p.offsets, b + 1) - read_index(in.offsets, p.offsets, b) : p.length;
}

struct Destination {
  bool exists;  // a packed row may lie outside all sequences
  Slot slot;
};

// Where row l of the source's b-th entry goes.
BT_FN Destination destination_of(BT_CONSTANT AppendParams& p, AppendIndices in, i64 b, i64 l) {
  if (is_packed(p)) {
    if (l < read_index(in.offsets, p.offsets, 0) || l >= read_index(in.offsets, p.offsets, p.sequences))
      return {false, {0, 0}};
    for (i64 high = p.sequences; high - b > 1;) {
      const i64 middle = (b + high) / 2;
      if (read_index(in.offsets, p.offsets, middle) <= l) {
        b = middle;
      } else {
        high = middle;
      }
    }
    l -= read_index(in.offsets, p.offsets, b);
  }
  return {true, slot_of(p.pages, in.block_table, b, read_index(in.start, p.start, b) + l)};
}

BT_FN i64 source_rows(BT_CONSTANT AppendParams& p) { return is_packed(p) ? p.length : p.sequences * p.length; }

BT_CPU_KERNEL(append, const AppendParams& p, const void* k, const void* v, const void* start, const void* offsets,
              const void* block_table, void* k_cache, void* v_cache)

}  // namespace bt
