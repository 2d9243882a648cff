#pragma once
#include "common/operand.h"
#include "cpu/kernel.h"
#include "ops/rope/phase.h"

namespace bt {

// Pair (a, b) becomes (a cos - b sin, a sin + b cos). Features past the pairs are copied. The kernels differ in where
// the angles come from.
struct RopeParams {
  i64 batch, length, heads, width, pairs;
  Operand x, y;     // [batch, length, heads, width]
  int interleaved;  // pair i is (2i, 2i + 1), not (i, i + pairs)
  int inverse;      // sin changes its sign
};

struct RopeTablesParams {
  RopeParams base;
  Operand cos, sin;  // [batch, length, heads, pairs]
};

BT_FN bool differ_by_head(BT_CONSTANT RopeTablesParams& p) { return p.cos.stride[2] != 0 || p.sin.stride[2] != 0; }

BT_CPU_KERNEL(rope_tables, const RopeTablesParams& p, const void* x, const void* cos, const void* sin, void* y)

// Each pair reads the row of the tables that one of the token's three positions names.
struct RopeAxesParams {
  RopeParams base;
  Operand cos, sin;   // [entries, pairs]
  Operand positions;  // [3, batch, length]
  i64 entries;
  int sections[3];
  int cycle;
};

BT_FN int axis_of(BT_CONSTANT RopeAxesParams& p, int pair) {
  if (!p.cycle) return int(pair >= p.sections[0]) + int(pair - p.sections[0] >= p.sections[1]);
  return pair / 3 < p.sections[pair % 3] ? pair % 3 : 0;
}

BT_FN i64 position_of(BT_CONSTANT RopeAxesParams& p, BT_GLOBAL const void* positions, int axis, i64 b, i64 l) {
  return read_index(positions, p.positions.dtype, offset(p.positions, axis, b) + l * p.positions.step);
}

BT_CPU_KERNEL(rope_axes, const RopeAxesParams& p, const void* x, const void* cos, const void* sin,
              const void* positions, void* y)

// Pair i of row l turns by (offset + l) ratio^i.
struct RopeComputedParams {
  RopeParams base;
  PerSequence offsets;
  Real ratio;
};

BT_CPU_KERNEL(rope_computed, const RopeComputedParams& p, const void* x, const void* offsets, void* y)

}  // namespace bt
