// The parts of an RMS norm that fused CPU kernels share.
#pragma once
#include "cpu/block.h"
#include "cpu/rows.h"

namespace bt::cpu::BT_ISA {

// weight + weight_offset, or ones, as a dense row.
template <typename A>
BT_FN const A* gains(const void* weight, const Operand& t, A shift, i64 width, A* staging) {
  if (t.dtype == kAbsent) {
    fill<A>(staging, width, 1);
    return staging;
  }
  const A* row = read_row(weight, t.dtype, t.step, width, staging);
  if (shift == 0) return row;
  for_lanes<A>(width, [=](i64 i, auto count) BT_INLINE { store(staging + i, load(row + i, count) + Vec<A>(shift)); });
  return staging;
}

template <typename A>
BT_FN void normalise_in_place(A* row, const A* gain, i64 width, A eps) {
  const A squares = reduce_row<Sum, A>(width, [=](i64 i, auto count) BT_INLINE {
    const Vec<A> v = load(row + i, count);
    return v * v;
  });
  const Vec<A> rstd(1 / std::sqrt(squares / A(width) + eps));
  for_lanes<A>(width, [=](i64 i, auto count)
                          BT_INLINE { store(row + i, load(row + i, count) * rstd * load(gain + i, count), count); });
}

}  // namespace bt::cpu::BT_ISA
