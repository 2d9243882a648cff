// Causal attention over a cache, by online softmax. The query heads that share a key head are handled
// together, as "rows": row r is query r / group of the r % group-th such head, so that K and V are read once
// for all.
#pragma once
#include "cpu/kernel.h"
#include "math/operand.h"

namespace bt {

BT_CONST int kLargestHead = 256;

struct AttentionParams {
  i64 batch, queries, capacity, window;
  Operand q, k, v, out;  // [batch, length, heads, size], with a unit step
  Operand mask;          // [batch, capacity]
  PerSequence lengths;
  Real scale, softcap;
  int kv_heads, group, head_size, value_size;
  int splits;  // how many GPU blocks share one sequence's keys
};

struct KeyRange {
  i64 begin, end;
};

// The keys that any of queries first to last may see, before the mask. It may be empty, but is never
// reversed.
BT_FN KeyRange visible_keys(BT_CONSTANT AttentionParams& p, i64 length, i64 first, i64 last) {
  const i64 after = length - p.queries + 1;  // one past query 0's position
  return {p.window > 0 ? greater(after + first - p.window, i64(0)) : i64(0), greater(after + last, i64(0))};
}

BT_FN bool is_kept(BT_CONSTANT AttentionParams& p, BT_GLOBAL const u8* mask, i64 b, i64 key) {
  return p.mask.dtype == kAbsent || mask[offset(p.mask, b) + key * p.mask.step] != 0;
}

// Where a row starts in q or in the output.
BT_FN i64 row_offset(BT_CONSTANT AttentionParams& p, BT_CONSTANT Operand& t, i64 b, i64 kv_head, int row) {
  return offset(t, b, row / p.group, kv_head * p.group + row % p.group);
}

// For few rows and for many.
BT_CPU_KERNEL(attend_split, const AttentionParams& p, const void* q, const void* k, const void* v, const void* lengths,
              const u8* mask, void* out)
BT_CPU_KERNEL(attend_tiled, const AttentionParams& p, const void* q, const void* k, const void* v, const void* lengths,
              const u8* mask, void* out)

}  // namespace bt
