// A paged cache is a pool of blocks, [blocks, block size, heads, size], and a table of which ones each sequence has.
#pragma once
#include "common/operand.h"

namespace bt {

struct Pages {
  Operand table;  // [batch, entries], or absent for a cache that has a batch dimension instead
  i64 block_size, blocks;
};

BT_FN bool is_paged(BT_CONSTANT Pages& pages) { return pages.table.dtype != kAbsent; }

BT_FN i64 table_entry(BT_CONSTANT Pages& pages, BT_GLOBAL const void* table, i64 b, i64 entry) {
  return read_index(table, pages.table.dtype, offset(pages.table, b) + entry * pages.table.step);
}

BT_FN bool is_block(BT_CONSTANT Pages& pages, i64 block) { return block >= 0 && block < pages.blocks; }

// The first two indices of a token in a cache.
struct Slot {
  i64 block, row;
};

// A GPU divides 32-bit positions much faster.
template <typename Position>
BT_FN Slot slot_of(BT_CONSTANT Pages& pages, BT_GLOBAL const void* table, i64 b, Position position) {
  if (!is_paged(pages)) return {b, i64(position)};
  const Position size = Position(pages.block_size), entry = position / size;
  return {table_entry(pages, table, b, entry), i64(position - entry * size)};
}

// Looks at every `jump`-th of the entries that hold a sequence's positions from `begin` up to `end`, from the
// `first`-th on. Returns the place in the table's row of one that names no block, or -1.
template <typename Position>
BT_FN i64 find_bad_entry(BT_CONSTANT Pages& pages, BT_GLOBAL const void* table, i64 b, Position begin, Position end,
                         int first, int jump) {
  if (begin >= end) return -1;
  const Position size = Position(pages.block_size), last = (end - 1) / size;
  for (Position entry = begin / size + first; entry <= last; entry += jump) {
    if (!is_block(pages, table_entry(pages, table, b, entry))) return entry;
  }
  return -1;
}

}  // namespace bt
