// A fragment is a 16 x 16 matrix in the registers of a warp, in a known layout. Each lane holds two neighbouring
// elements of each 8 x 8 quarter: its element e is at
//
//   row     fragment_row(at) + 8 (e / 2 % 2)
//   column  fragment_column(at) + e % 2 + 8 (e / 4)
//
// So a kernel works on a product's sums where they are, and rounds them into the left operand of the next product.
// gpu/host_fragment.h describes what each back end supplies, and gpu/tile.h moves fragments to and from memory.
#pragma once
#include "gpu/collectives.h"

namespace bt {
namespace gpu {

BT_CONST int kFragment = 16, kLaneElements = 8;

template <typename T>
struct Fragment {
  u32 pair[4];  // of halves, one for each quarter
};

template <>
struct Fragment<float> {
  float v[kLaneElements];
};

typedef Fragment<float> Sums;

// A right operand is laid out as the back end's product wants it, so kernels cannot look inside.
template <typename T>
struct RightFragment {
  Fragment<T> held;
};

// How far element e is from element 0.
BT_FN constexpr int rows_down(int e) { return e / 2 % 2 * 8; }
BT_FN constexpr int columns_along(int e) { return e % 2 + e / 4 * 8; }

// The j-th of the lane's four elements in its upper row, 0, or its lower, 1.
BT_FN constexpr int in_row(int lower, int j) { return 2 * lower + j / 2 * 4 + j % 2; }

// Elements e and e + 1, as they lie in memory.
BT_FN u64 bits_of_pair(Sums f, int e) { return math::bits_of(f.v[e]) | u64(math::bits_of(f.v[e + 1])) << 32; }

BT_FN Sums widened(Sums f) { return f; }

template <typename T>
BT_FN Sums widened(Fragment<T> f) {
  Sums wide;
  BT_UNROLL
  for (int e = 0; e < kLaneElements; ++e) wide.v[e] = widen(T(u16(f.pair[e / 2] >> e % 2 * 16)));
  return wide;
}

// The product in PTX's layout on a GPU with no matrix instruction for T. Each round takes a quarter of the depth from
// one of the four lanes that share a row.
template <typename T>
BT_FN void mma_by_shuffles(Place at, BT_LOCAL Sums& sums, Fragment<T> left, RightFragment<T> right) {
  const Sums a = widened(left), b = widened(right.held);
  BT_ROLLED
  for (int mate = 0; mate < 4; ++mate) {
    Sums rows, columns[2];
    BT_UNROLL
    for (int e = 0; e < kLaneElements; ++e) {
      rows.v[e] = shuffle(a.v[e], (lane_of(at) & ~3) + mate);
      columns[0].v[e] = shuffle(b.v[e], at.rank % 4 * 8 + mate);
      columns[1].v[e] = shuffle(b.v[e], at.rank % 4 * 8 + 4 + mate);
    }
    BT_UNROLL
    for (int e = 0; e < kLaneElements; ++e) {
      BT_UNROLL
      for (int k = 0; k < 4; ++k)
        sums.v[e] = math::fma(rows.v[k / 2 * 4 + (e & 2) + k % 2], columns[e % 2].v[(e & 4) + k], sums.v[e]);
    }
  }
}

}  // namespace gpu
}  // namespace bt

#if defined(__METAL_VERSION__)
#include "gpu/metal/fragment.h"
#elif defined(__CUDACC__)
#include "gpu/cuda/fragment.h"
#else
#include "gpu/host_fragment.h"
#endif

namespace bt {
namespace gpu {

BT_FN Sums rounded(float, Sums sums) { return sums; }

template <typename T>
BT_FN Fragment<T> rounded(T, Sums sums) {
  Fragment<T> f;
  BT_UNROLL
  for (int i = 0; i < 4; ++i) f.pair[i] = round_pair(T(), sums.v[2 * i], sums.v[2 * i + 1]);
  return f;
}

// Rounds `rest`, and leaves in it what the rounding lost. The products with two or three such terms add up to nearly
// that of the float32 operand.
template <typename T>
BT_FN Fragment<T> take_term(T, BT_LOCAL Sums& rest) {
  const Fragment<T> term = rounded(T(), rest);
  const Sums taken = widened(term);
  BT_UNROLL
  for (int e = 0; e < kLaneElements; ++e) rest.v[e] -= taken.v[e];
  return term;
}

// The transpose of a fragment of halves, as a right operand. It costs nothing where those are held transposed.
template <typename T>
BT_FN RightFragment<T> transposed_as_right(Place at, Fragment<T> f) {
  RightFragment<T> right = {{{f.pair[0], f.pair[2], f.pair[1], f.pair[3]}}};
  if (mma_transposes_right()) return right;
  const int row = fragment_row(at), column = fragment_column(at), shift = row % 2 * 16;
  BT_UNROLL
  for (int i = 0; i < 4; ++i) {
    const u32 low = shuffle_bits(right.held.pair[i], lane_holding(column, row));
    const u32 high = shuffle_bits(right.held.pair[i], lane_holding(column + 1, row));
    right.held.pair[i] = (low >> shift & 0xffffu) | high >> shift << 16;
  }
  return right;
}

template <typename T>
BT_FN Fragment<T> filled_with(float value) {
  return rounded(T(), Sums{{value, value, value, value, value, value, value, value}});
}

// The product with this has each row's sum in every column.
template <typename T>
BT_FN RightFragment<T> all_ones() {
  return {filled_with<T>(1.0f)};
}

// Across the four lanes that share a row.
template <typename Op, typename V>
BT_FN V reduce_fragment_row(V v) {
  v = Op::combine(v, shuffle_xor(v, 1));
  return Op::combine(v, shuffle_xor(v, far_row_mate()));
}

}  // namespace gpu
}  // namespace bt
