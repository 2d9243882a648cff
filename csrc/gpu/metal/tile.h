// The matrix tile as four 8 x 8 simdgroup matrices. The emulator runs this file too, on a model of them.
#pragma once

namespace bt {
namespace gpu {

template <typename T, typename Native>
struct SimdgroupTile {
  template <typename Element, bool kTransposed>
  struct Quarters {
    metal::simdgroup_matrix<Element, 8, 8> at[2][2];
  };
  typedef Quarters<Native, false> Left;
  typedef Quarters<Native, false> Right;
  typedef Quarters<Native, true> RightTransposed;
  typedef Quarters<float, false> Sum;
  struct RowScale {
    metal::simdgroup_matrix<float, 8, 8> factors[2];  // for the upper rows and the lower, the same in every column
  };

  template <bool kTransposed>
  static BT_FN void load(Place, BT_LOCAL Quarters<Native, kTransposed>& operand, BT_SHARED const T* corner, int pitch) {
    touch_tile(corner, pitch * int(sizeof(T)), kTile * int(sizeof(T)));
    BT_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int row = kTransposed ? i % 2 : i / 2, column = kTransposed ? i / 2 : i % 2;
      metal::simdgroup_load(operand.at[i / 2][i % 2], (BT_SHARED const Native*)corner + 8 * (row * pitch + column),
                            u64(pitch), metal::ulong2(0), kTransposed);
    }
  }

  static BT_FN void zero(BT_LOCAL Sum& sum) {
    BT_UNROLL
    for (int i = 0; i < 4; ++i) sum.at[i / 2][i % 2] = metal::make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
  }

  template <bool kTransposed>
  static BT_FN void multiply_add(BT_LOCAL Sum& sum, BT_LOCAL const Left& a,
                                 BT_LOCAL const Quarters<Native, kTransposed>& b) {
    BT_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int k = i / 4, row = i / 2 % 2, column = i % 2;
      metal::simdgroup_multiply_accumulate(sum.at[row][column], a.at[row][k], b.at[k][column], sum.at[row][column]);
    }
  }

  static BT_FN void store(Place, BT_LOCAL const Sum& sum, BT_SHARED float* corner, int pitch) {
    touch_tile(corner, pitch * 4, kTile * 4);
    BT_UNROLL
    for (int i = 0; i < 4; ++i)
      metal::simdgroup_store(sum.at[i / 2][i % 2], corner + 8 * (i / 2 * pitch + i % 2), u64(pitch));
  }

  // Which lane holds which element is unspecified, but alike for two matrices: load the factors as one. A product with
  // a diagonal matrix would spread one row's NaN to the others.
  static BT_FN void load(Place at, BT_LOCAL RowScale& scale, BT_SHARED float* scratch, float factor) {
    BT_UNROLL
    for (int i = 0; i < 4; ++i) scratch[lane_of(at) * 4 + i] = factor;
    warp_barrier();
    BT_UNROLL
    for (int i = 0; i < 2; ++i) metal::simdgroup_load(scale.factors[i], (BT_SHARED const float*)scratch + 64 * i, 8);
    warp_barrier();
  }

  static BT_FN void scale_rows(BT_LOCAL Sum& sum, BT_LOCAL RowScale& scale) {
    BT_UNROLL
    for (int i = 0; i < 4; ++i) multiply_elements(sum.at[i / 2][i % 2], scale.factors[i / 2]);
  }
};

template <>
struct TileFor<f16> {
  typedef SimdgroupTile<f16, half> type;
};

template <>
struct TileFor<bf16> {
  typedef SimdgroupTile<bf16, bfloat> type;
};

}  // namespace gpu
}  // namespace bt
