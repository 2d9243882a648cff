// Attention by online softmax, in all its variants. The query heads that share a key head are handled together, as
// "rows": row r is query r / group of the r % group-th such head, so that K and V are read once for all.
//
//   score = softcap(scale q.k) + bias - slope |position - key|     where the key is visible
//   total = exp(sink) + sum of exp(score)
//   out   = dropout(exp(score) / total) v
//   lse   = log(total)
#pragma once
#include "cpu/kernel.h"
#include "ops/attention/pages.h"

namespace bt {

BT_CONST int kMaxHead = 576;
BT_CONST i64 kNoLimit = i64(1) << 48;

struct AttentionParams {
  i64 batch, queries, keys;  // the most that a sequence has
  i64 left, right;           // how far from its position a query sees
  Operand q, k, v, out;      // [batch, length, heads, size], with a unit step
  Operand lse;               // [batch, length, heads, 1]
  Operand mask, bias;        // [batch, heads, queries, keys]
  Operand slopes;            // [batch, heads]
  Operand sinks;             // [heads]
  Pages pages;
  // Packed sequences lie end to end, between offsets. If they are not packed, or their keys are `cached`, key_bounds
  // says how many keys each has.
  PerSequence query_bounds, key_bounds;
  i64 packed_queries, packed_keys;
  Real scale, softcap;
  // Dropout keeps a weight, times kept_factor, if its 24 random bits are at least dropout_bits. A row uses
  // dropout_pitch random numbers.
  i64 dropout_pitch;
  Real kept_factor;
  u32 dropout_bits;
  int packed, kv_heads, group, head_size, value_size;
  // If these are set, a row of the bias has a term for each vertical distance, then one for each horizontal one.
  int grid_h, grid_w;
  int statistics;  // whether to write each row's (max, 1 / sum): a weight is exp(score - max) / sum
  // Whether there is a tensor like `out` that holds its rounding error. The backward subtracts grad . out from terms of
  // about the same size, and that cancellation would magnify the error.
  int remainder;
  int splits;      // how many GPU blocks share one sequence's keys
  int max_splits;  // of those, or of a CPU's tasks
  int cached;      // whether k and v are caches
  int decodes;     // whether the kernels for few rows may take the call
};

// Each gradient is laid out as it is described here. Those of q and of the bias are sums, which start as zeros.
struct AttentionGradientParams {
  AttentionParams call;
  Operand grad, q, k, v, bias;
};

struct AttentionInputs {
  BT_GLOBAL const void *q, *k, *v, *query_bounds, *key_bounds, *block_table;
  BT_GLOBAL const u8* mask;
  BT_GLOBAL const void *bias, *sinks;
  BT_GLOBAL const float* slopes;
  BT_GLOBAL const i64* rng;
};

// Every attention kernel's first pointers.
#define BT_ATTENTION_INPUTS                                                                                      \
  BT_GLOBAL const void *q, BT_GLOBAL const void *k, BT_GLOBAL const void *v, BT_GLOBAL const void *query_bounds, \
      BT_GLOBAL const void *key_bounds, BT_GLOBAL const void *block_table, BT_GLOBAL const u8 *mask,             \
      BT_GLOBAL const void *bias, BT_GLOBAL const void *sinks, BT_GLOBAL const float *slopes, BT_GLOBAL const i64 *rng
#define BT_GATHER_INPUTS {q, k, v, query_bounds, key_bounds, block_table, mask, bias, sinks, slopes, rng}

// One key head of one sequence.
struct Head {
  i64 b, first_query, first_key, queries, keys;
  int index;
};

// A backward has no caches, and on a GPU no registers to spare for them.
template <bool kMayBeCached = true>
BT_FN Head head_of(BT_CONSTANT AttentionParams& p, AttentionInputs in, i64 b, i64 index) {
  const i64 bound = read_index(in.key_bounds, p.key_bounds, b);
  if (!p.packed) return {b, 0, 0, p.queries, bound, int(index)};
  const i64 first = read_index(in.query_bounds, p.query_bounds, b);
  // Unsigned, because a GPU has yet to check them.
  const u64 queries = u64(read_index(in.query_bounds, p.query_bounds, b + 1)) - u64(first);
  if (kMayBeCached && p.cached) return {b, first, 0, i64(queries), bound, int(index)};
  const u64 keys = u64(read_index(in.key_bounds, p.key_bounds, b + 1)) - u64(bound);
  return {b, first, bound, i64(queries), i64(keys), int(index)};
}

// begin <= end always holds.
struct Range {
  i64 begin, end;
};

BT_FN Range clipped(i64 begin, i64 end, i64 size) {
  begin = min(max(begin, i64(0)), size);
  return {begin, min(max(end, begin), size)};
}

// A query's position among the keys. The last query is aligned with the last key.
BT_FN i64 position_of(BT_CONSTANT AttentionParams& p, Head h, int row) { return row / p.group + h.keys - h.queries; }

// The keys that any of rows first to last may see, before the mask.
BT_FN Range visible_keys(BT_CONSTANT AttentionParams& p, Head h, int first, int last) {
  return clipped(position_of(p, h, first) - p.left, position_of(p, h, last) + p.right + 1, h.keys);
}

// The queries that may see any of keys first to last, and their rows.
BT_FN Range seeing_queries(BT_CONSTANT AttentionParams& p, Head h, i64 first, i64 last) {
  return clipped(first - p.right + h.queries - h.keys, last + p.left + 1 + h.queries - h.keys, h.queries);
}
BT_FN Range seeing_rows(BT_CONSTANT AttentionParams& p, Head h, i64 first, i64 last) {
  const Range r = seeing_queries(p, h, first, last);
  return {r.begin * p.group, r.end * p.group};
}

// Bit i is set where first + i is in the range, for i below count, which is below 64.
BT_FN u64 bits_in(Range r, i64 first, int count) {
  const Range own = clipped(r.begin - first, r.end - first, count);
  return (u64(1) << own.end) - (u64(1) << own.begin);
}

BT_FN i64 query_head(BT_CONSTANT AttentionParams& p, Head h, int row) { return i64(h.index) * p.group + row % p.group; }

// Where a row starts in a tensor like q, and a key in one like k that is not paged.
BT_FN i64 row_offset(BT_CONSTANT AttentionParams& p, BT_CONSTANT Operand& t, Head h, int row) {
  return offset(t, h.b, h.first_query + row / p.group, query_head(p, h, row));
}
BT_FN i64 key_offset(BT_CONSTANT Operand& t, Head h, i64 key) { return offset(t, h.b, h.first_key + key, h.index); }

// Where a score lies in a tensor like the mask.
BT_FN i64 score_offset(BT_CONSTANT AttentionParams& p, BT_CONSTANT Operand& t, Head h, int row, i64 key) {
  return offset(t, h.b, query_head(p, h, row), row / p.group) + key * t.step;
}

// A row's place among all of the call's, which numbers its statistics and its uniforms.
BT_FN i64 row_number(BT_CONSTANT AttentionParams& p, Head h, int row) {
  const i64 token = (p.packed ? h.first_query : h.b * p.queries) + row / p.group;
  return token * p.kv_heads * p.group + query_head(p, h, row);
}

BT_FN bool is_kept(BT_CONSTANT AttentionParams& p, AttentionInputs in, Head h, int row, i64 key) {
  return p.mask.dtype == kAbsent || in.mask[score_offset(p, p.mask, h, row, key)] != 0;
}

BT_FN float slope_of(BT_CONSTANT AttentionParams& p, AttentionInputs in, Head h, int row) {
  return in.slopes[offset(p.slopes, h.b) + query_head(p, h, row) * p.slopes.step];
}

// Which of a query's terms goes with the keys in line y of the grid, and with those in column x.
BT_FN int vertical_term(BT_CONSTANT AttentionParams& p, int query, int y) {
  return query / p.grid_w - y + p.grid_h - 1;
}
BT_FN int horizontal_term(BT_CONSTANT AttentionParams& p, int query, int x) {
  return 2 * p.grid_h - 1 + query % p.grid_w - x + p.grid_w - 1;
}

// Whether the time for so many queries goes into reading K and V, and not into arithmetic.
BT_FN bool has_few_rows(BT_CONSTANT AttentionParams& p, i64 queries) { return queries == 1 || queries * p.group < 16; }

// In a call that `decodes`, attend_split is for the sequences with few rows. attend_tiled is for all others.
BT_CPU_KERNEL(attend_split, const AttentionParams& p, BT_ATTENTION_INPUTS, void* out, void* lse)
BT_CPU_KERNEL(attend_tiled, const AttentionParams& p, BT_ATTENTION_INPUTS, void* out, void* lse, void* statistics,
              void* remainder)
BT_CPU_KERNEL(attend_backward, const AttentionGradientParams& g, BT_ATTENTION_INPUTS, const void* statistics,
              const void* grad, const void* means, void* grad_q, void* grad_k, void* grad_v, void* grad_bias)

}  // namespace bt
