// A fragment as four simdgroup matrices. The emulator runs this file too, on a model of them.
// Apple does not say which lane holds which elements, so the launcher checks this layout before its first use.
#pragma once

namespace bt {
namespace gpu {
namespace simdgroup {

BT_FN int fragment_row(Place at) { return (at.rank >> 2 & 4) | (at.rank >> 1 & 3); }
BT_FN int fragment_column(Place at) { return (at.rank >> 1 & 4) | (at.rank << 1 & 2); }
BT_FN int far_row_mate() { return 8; }
BT_FN int lane_holding(int row, int column) {
  return (row & 4) << 2 | (row & 3) << 1 | (column & 4) << 1 | (column & 2) >> 1;
}
BT_FN bool mma_transposes_right() { return false; }

typedef metal::simdgroup_matrix<float, 8, 8> Quarter;

BT_FN Quarter quarter_of(Sums f, int quarter) {
  Quarter m;
  m.thread_elements()[0] = f.v[2 * quarter];
  m.thread_elements()[1] = f.v[2 * quarter + 1];
  return m;
}

// Apple's GPUs multiply halves hardly faster than floats.
template <typename T>
BT_FN void mma(Place, BT_LOCAL Sums& sums, Fragment<T> left, RightFragment<T> right) {
  const Sums a = widened(left), b = widened(right.held);
  BT_UNROLL
  for (int quarter = 0; quarter < 4; ++quarter) {
    Quarter sum = quarter_of(sums, quarter);
    BT_UNROLL
    for (int k = 0; k < 2; ++k)
      metal::simdgroup_multiply_accumulate(sum, quarter_of(a, 2 * k + quarter % 2), quarter_of(b, quarter / 2 * 2 + k),
                                           sum);
    sums.v[2 * quarter] = sum.thread_elements()[0];
    sums.v[2 * quarter + 1] = sum.thread_elements()[1];
  }
}

}  // namespace simdgroup
}  // namespace gpu
}  // namespace bt
