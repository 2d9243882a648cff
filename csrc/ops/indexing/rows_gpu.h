#pragma once
#include "gpu/memory.h"
#include "ops/indexing/rows.h"

namespace bt {
namespace gpu {

BT_FN bool names_an_entry(Place at, BT_CONSTANT EmbeddingParams& p, Cell cell, i64 index) {
  if (index >= 0 && index < p.entries) return true;
  if (cell.column > 0) return false;
  if (p.op == kLookup) report(at, "brotensor::embedding_lookup: indices must name rows of the table, got ", index);
  if (p.op == kGather) report(at, "brotensor::gather_rows: indices must name rows of the table, got ", index);
  if (p.op == kScatter) report(at, "brotensor::scatter_rows: indices must name rows of the table, got ", index);
  if (p.op == kScatterAdd) report(at, "brotensor::scatter_rows_add: indices must name rows of the table, got ", index);
  return false;
}

struct Embedding {
  typedef EmbeddingParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = kFlatThreads;

  static BT_FN void run(Place at, BT_SHARED Shared&, BT_CONSTANT Params& p, BT_GLOBAL const void* table,
                        BT_GLOBAL const void* indices, BT_GLOBAL void* rows) {
    const Cell cell = flat_cell(at, p.width);
    if (cell.row >= p.count) return;
    const i64 index = read_index(indices, p.index_dtype, cell.row);
    if (!names_an_entry(at, p, cell, index)) return;
    store_raw(rows, span(p.rows, offset(p.rows, cell.row), cell.column, p.width),
              load_raw(table, span(p.table, offset(p.table, index), cell.column, p.width)));
  }
};

// The sorted indices are cut into segments of equal length. One that lies within a run of equal indices is summed
// ahead, by threads of its own, so that a frequent index, such as padding, costs about the square root of its count.
struct ScatterParams {
  EmbeddingParams base;
  i64 segment;
};

BT_FN i64 sorted_index(BT_CONSTANT EmbeddingParams& p, BT_GLOBAL const void* sorted, i64 i) {
  return read_index(sorted, p.index_dtype, i);
}

BT_FN Span segment_span(BT_CONSTANT EmbeddingParams& p, i64 segment, i64 column) {
  return {segment * p.width + column, 1, p.width - column, kF32, 1};
}

BT_FN Pack added(Pack a, Pack b) {
  BT_UNROLL
  for (int i = 0; i < kPack; ++i) a.v[i] += b.v[i];
  return a;
}

// Adds the rows at places begin to end of the sorted order.
BT_FN Pack add_rows(BT_CONSTANT EmbeddingParams& p, BT_GLOBAL const void* rows, BT_GLOBAL const i64* order, i64 begin,
                    i64 end, i64 column, Pack sums) {
  for (i64 i = begin; i < end; ++i)
    sums = added(sums, load(rows, span(p.rows, offset(p.rows, order[i]), column, p.width)));
  return sums;
}

struct SumSegments {
  typedef ScatterParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = kFlatThreads;

  static BT_FN void run(Place at, BT_SHARED Shared&, BT_CONSTANT Params& s, BT_GLOBAL const void* rows,
                        BT_GLOBAL const void* sorted, BT_GLOBAL const i64* order, BT_GLOBAL float* segment_sums) {
    BT_CONSTANT EmbeddingParams& p = s.base;
    const Cell cell = flat_cell(at, p.width);
    const i64 begin = cell.row * s.segment, end = begin + s.segment;
    if (end > p.count || sorted_index(p, sorted, begin) != sorted_index(p, sorted, end - 1)) return;
    store(segment_sums, segment_span(p, cell.row, cell.column),
          add_rows(p, rows, order, begin, end, cell.column, splat(0.0f)));
  }
};

// A run of equal indices belongs to the threads at its start: no atomics, and one rounding.
struct ScatterRows {
  typedef ScatterParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = kFlatThreads;

  // Doubles its step until it leaves the run, and then halves it.
  static BT_FN i64 end_of_run(BT_CONSTANT EmbeddingParams& p, BT_GLOBAL const void* sorted, i64 begin, i64 index) {
    i64 last = begin, step = 1;
    for (; last + step < p.count && sorted_index(p, sorted, last + step) == index; step *= 2) last += step;
    while ((step /= 2) > 0) {
      if (last + step < p.count && sorted_index(p, sorted, last + step) == index) last += step;
    }
    return last + 1;
  }

  static BT_FN void run(Place at, BT_SHARED Shared&, BT_CONSTANT Params& s, BT_GLOBAL const void* rows,
                        BT_GLOBAL const void* sorted, BT_GLOBAL const i64* order, BT_GLOBAL const float* segment_sums,
                        BT_GLOBAL void* table) {
    BT_CONSTANT EmbeddingParams& p = s.base;
    const Cell cell = flat_cell(at, p.width);
    if (cell.row >= p.count) return;
    const i64 begin = cell.row, index = sorted_index(p, sorted, begin);
    if (begin > 0 && sorted_index(p, sorted, begin - 1) == index) return;
    if (!names_an_entry(at, p, cell, index)) return;
    const i64 end = end_of_run(p, sorted, begin, index);
    const Span entry = span(p.table, offset(p.table, index), cell.column, p.width);
    if (p.op == kScatter)
      return copy(rows, span(p.rows, offset(p.rows, order[end - 1]), cell.column, p.width), table, entry);

    // The rows before the run's first whole segment, the segments, and the rows after them.
    Pack sums = p.op == kScatterAdd ? load(table, entry) : splat(0.0f);
    const i64 first = signed_ceil_div(begin, s.segment), last = max(first, fast_div(end, s.segment));
    sums = add_rows(p, rows, order, begin, min(first * s.segment, end), cell.column, sums);
    for (i64 segment = first; segment < last; ++segment)
      sums = added(sums, load(segment_sums, segment_span(p, segment, cell.column)));
    store(table, entry, add_rows(p, rows, order, last * s.segment, end, cell.column, sums));
  }
};

BT_KERNEL(Embedding)
BT_KERNEL(SumSegments)
BT_KERNEL(ScatterRows)

}  // namespace gpu
}  // namespace bt
