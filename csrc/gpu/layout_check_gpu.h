// Holds a back end's fragments against a known product. The launcher runs this before the first kernel that uses them.
#pragma once
#include "gpu/tile.h"

namespace bt {
namespace gpu {

struct LayoutCheckParams {
  int reports;  // whether a fault is also reported, for a host that will not wait for the answer
};

// The operands are small integers with no symmetry, so that every sum is exact, and any element out of place shows.
template <typename T>
struct CheckLayout {
  typedef LayoutCheckParams Params;
  BT_CONST int kThreads = kWarp;
  BT_CONST DType kFragments = DTypeOf<T>::value;
  struct Shared {
    Tile<T, kFragment, 2 * kFragment> plain, transposed;  // the left operand, and then the right one
  };

  static BT_FN float value_at(int row, int column) { return float((row * 37 + column * 11 + row * column) % 61 - 30); }

  static BT_FN float product_at(int row, int column) {
    float sum = 0.0f;
    for (int k = 0; k < kFragment; ++k) sum += value_at(row, k) * value_at(k, kFragment + column);
    return sum;
  }

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL float* faults) {
    for (int side = 0; side < 2 * kFragment; side += kFragment) {
      const int row = at.rank / 2, column = at.rank % 2 * kPack;
      Pack plain, transposed;
      BT_UNROLL
      for (int i = 0; i < kPack; ++i) {
        plain.v[i] = value_at(row, side + column + i);
        transposed.v[i] = value_at(column + i, side + row);
      }
      put_pack(shared.plain, row, side + column, round_to(kFragments, plain));
      put_pack(shared.transposed, row, side + column, round_to(kFragments, transposed));
    }
    barrier();

    // Three ways to the same product: from each tile, and with a left operand that was made in the registers.
    const int row = fragment_row(at), column = fragment_column(at);
    Sums made, sums = {};
    BT_UNROLL
    for (int e = 0; e < kLaneElements; ++e) made.v[e] = value_at(row + rows_down(e), column + columns_along(e));
    const RightFragment<T> right = load_right(at, shared.plain, 0, kFragment);
    mma(at, sums, load_left(at, shared.plain, 0, 0), right);
    mma(at, sums, load_left_transposed(at, shared.transposed, 0, 0),
        load_right_transposed(at, shared.transposed, 0, kFragment));
    mma(at, sums, rounded(T(), made), right);

    // Lanes that share a row hold columns 0, 2, 4 and 6.
    float wrong = float(reduce_fragment_row<Sum>(float(16 * row + column)) != float(64 * row + 12));
    wrong += float(lane_holding(row, column) != at.rank);
    BT_UNROLL
    for (int e = 0; e < kLaneElements; ++e)
      wrong += float(sums.v[e] != 3.0f * product_at(row + rows_down(e), column + columns_along(e)));
    wrong = reduce_lanes<Sum>(wrong, kWarp);
    if (at.rank != 0) return;
    *faults = wrong;
    if (p.reports && wrong > 0.0f)
      report(at, "brotensor: this GPU lays out its matrices in an unknown way. Wrong sums of 256: ", i64(wrong));
  }
};

BT_KERNEL(CheckLayout<float>)
BT_KERNEL(CheckLayout<f16>)
BT_KERNEL(CheckLayout<bf16>)

}  // namespace gpu
}  // namespace bt
