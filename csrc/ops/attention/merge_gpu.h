#pragma once
#include "gpu/element.h"
#include "gpu/math.h"
#include "gpu/rows.h"
#include "ops/attention/merge.h"

namespace bt {
namespace gpu {

struct MergedRow {
  i64 batch, token, head;
  float weight_a, weight_b, lse;
};

BT_FN i64 offset_of(BT_CONSTANT Operand& t, MergedRow row) { return offset(t, row.batch, row.token, row.head); }

BT_FN float read_lse(BT_GLOBAL const float* lse, BT_CONSTANT Operand& t, MergedRow row) {
  const float value = read_stored<float, float>(lse, offset_of(t, row));
  return value == math::infinity() ? -value : value;
}

BT_FN MergedRow merged_row(BT_CONSTANT MergeParams& p, i64 index, BT_GLOBAL const float* lse_a,
                           BT_GLOBAL const float* lse_b) {
  const i64 head = pop_index(index, p.heads), token = pop_index(index, p.length);
  const MergedRow empty = {index, token, head, 0.0f, 0.0f, -math::infinity()};
  const float a = read_lse(lse_a, p.lse_a, empty), b = read_lse(lse_b, p.lse_b, empty);
  const float top = max_number(max_number(a, b), kLowestFloat);
  const float share_a = quick_exp(a - top), share_b = quick_exp(b - top), total = share_a + share_b;
  if (total == 0.0f) return empty;
  return {index, token, head, share_a / total, share_b / total, top + math::log(total)};
}

BT_FN Pack load_part(BT_GLOBAL const void* data, BT_CONSTANT Operand& t, MergedRow row, float weight, i64 column,
                     i64 width) {
  return load(data, span(t, offset_of(t, row), column, weight == 0.0f ? 0 : width));
}

BT_FN Span dense_span(DType dtype, i64 row, i64 column, i64 width) {
  return {row * width + column, 1, width - column, dtype, 1};
}

// A thread for each pack. Rows of no features still have one, for their log-sum-exp.
struct MergeParts {
  typedef MergeParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = kFlatThreads;

  static BT_FN i64 blocks(BT_CONSTANT Params& p) { return flat_blocks(p.rows, max(p.width, i64(1))); }

  static BT_FN void run(Place at, BT_SHARED Shared&, BT_CONSTANT Params& p, BT_GLOBAL const void* a,
                        BT_GLOBAL const float* lse_a, BT_GLOBAL const void* b, BT_GLOBAL const float* lse_b,
                        BT_GLOBAL void* out, BT_GLOBAL float* lse) {
    const Cell cell = flat_cell(at, max(p.width, i64(1)));
    if (cell.row >= p.rows) return;
    const MergedRow row = merged_row(p, cell.row, lse_a, lse_b);
    const Pack of_b = load_part(b, p.b, row, row.weight_b, cell.column, p.width);
    Pack sum = load_part(a, p.a, row, row.weight_a, cell.column, p.width);
    BT_UNROLL
    for (int i = 0; i < kPack; ++i) sum.v[i] = sum.v[i] * row.weight_a + of_b.v[i] * row.weight_b;
    store(out, dense_span(p.a.dtype, cell.row, cell.column, p.width), sum);
    if (cell.column == 0) lse[offset_of(p.lse, row)] = row.lse;
  }
};

struct MergePartsBackward {
  typedef MergeParams Params;
  typedef RowShared Shared;
  BT_CONST int kThreads = kRowThreads;

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* a,
                        BT_GLOBAL const float* lse_a, BT_GLOBAL const void* b, BT_GLOBAL const float* lse_b,
                        BT_GLOBAL const void* grad, BT_GLOBAL const float* grad_lse, BT_GLOBAL void* grad_a,
                        BT_GLOBAL float* grad_lse_a, BT_GLOBAL void* grad_b, BT_GLOBAL float* grad_lse_b) {
    const Row team = row_of(at, p.rows, p.width);
    const MergedRow row = merged_row(p, min(team.index, p.rows - 1), lse_a, lse_b);
    const float wa = row.weight_a, wb = row.weight_b;
    float lead = 0.0f;
    for (i64 column = team.first; column < team.width; column += team.jump) {
      const Pack g = load(grad, span(p.grad, offset_of(p.grad, row), column, p.width));
      const Pack of_a = load_part(a, p.a, row, wa, column, p.width), of_b = load_part(b, p.b, row, wb, column, p.width);
      Pack to_a, to_b;
      BT_UNROLL
      for (int i = 0; i < kPack; ++i) {
        lead += g.v[i] * (of_a.v[i] - of_b.v[i]);
        to_a.v[i] = g.v[i] * wa;
        to_b.v[i] = g.v[i] * wb;
      }
      store(grad_a, dense_span(p.a.dtype, team.index, column, p.width), to_a);
      store(grad_b, dense_span(p.b.dtype, team.index, column, p.width), to_b);
    }
    lead = reduce_row<Sum>(at, shared, team, lead);
    if (!team.leader) return;
    const float g = read_stored<float, float>(grad_lse, offset_of(p.grad_lse, row));
    grad_lse_a[offset_of(p.lse, row)] = wa == 0.0f ? 0.0f : wa * (g + wb * lead);
    grad_lse_b[offset_of(p.lse, row)] = wb == 0.0f ? 0.0f : wb * (g - wa * lead);
  }
};

BT_KERNEL(MergeParts)
BT_KERNEL(MergePartsBackward)

}  // namespace gpu
}  // namespace bt
