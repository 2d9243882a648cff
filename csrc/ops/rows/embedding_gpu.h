#pragma once
#include "gpu/memory.h"
#include "ops/rows/embedding.h"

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
    put(rows, span(p.rows, offset(p.rows, cell.row), cell.column, p.width),
        fetch(table, span(p.table, offset(p.table, index), cell.column, p.width)));
  }
};

// A run of equal indices belongs to the threads at its start: no atomics, and one rounding.
struct ScatterRows {
  typedef EmbeddingParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = kFlatThreads;

  static BT_FN void run(Place at, BT_SHARED Shared&, BT_CONSTANT Params& p, BT_GLOBAL const void* rows,
                        BT_GLOBAL const void* sorted, BT_GLOBAL const i64* order, BT_GLOBAL void* table) {
    const Cell cell = flat_cell(at, p.width);
    if (cell.row >= p.count) return;
    const i64 index = read_index(sorted, p.index_dtype, cell.row);
    if (cell.row > 0 && read_index(sorted, p.index_dtype, cell.row - 1) == index) return;
    if (!names_an_entry(at, p, cell, index)) return;
    const Span entry = span(p.table, offset(p.table, index), cell.column, p.width);
    Pack sums = p.op == kScatterAdd ? load(table, entry) : splat(0.0f);
    for (i64 i = cell.row; i < p.count && read_index(sorted, p.index_dtype, i) == index; ++i) {
      const Pack row = load(rows, span(p.rows, offset(p.rows, order[i]), cell.column, p.width));
      BT_UNROLL
      for (int j = 0; j < kPack; ++j) sums.v[j] = p.op == kScatter ? row.v[j] : sums.v[j] + row.v[j];
    }
    store(table, entry, sums);
  }
};

BT_KERNEL(Embedding)
BT_KERNEL(ScatterRows)

}  // namespace gpu
}  // namespace bt
