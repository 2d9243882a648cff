// What a linear layer does with the sums of its product.
#pragma once
#include "common/activation.h"
#include "gpu/memory.h"

namespace bt {
namespace gpu {

// The pack of a dense float32 [rows, columns] that a flat kernel's thread owns.
BT_FN Pack load_sums(BT_GLOBAL const float* sums, Cell cell, i64 columns) {
  return load(sums, Span{cell.row * columns + cell.column, 1, columns - cell.column, kF32, 1});
}

// Adds the bias, and stores the activation in y and its argument in `pre`. P has those three Operands, of which the
// bias and `pre` may be absent, and the activation.
template <typename P>
BT_FN void store_activated(BT_CONSTANT P& p, BT_GLOBAL const void* bias, BT_GLOBAL void* y, BT_GLOBAL void* pre,
                           i64 row, i64 column, i64 columns, Pack sums) {
  if (p.bias.dtype != kAbsent) {
    const Pack shift = load(bias, span(p.bias, 0, column, columns));
    BT_UNROLL
    for (int i = 0; i < kPack; ++i) sums.v[i] += shift.v[i];
  }
  if (p.pre.dtype != kAbsent) store(pre, span(p.pre, offset(p.pre, row), column, columns), sums);
  BT_UNROLL
  for (int i = 0; i < kPack; ++i) sums.v[i] = math::activate(p.activation, sums.v[i]);
  store(y, span(p.y, offset(p.y, row), column, columns), sums);
}

}  // namespace gpu
}  // namespace bt
