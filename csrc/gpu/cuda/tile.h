// The matrix tile on tensor cores. bfloat16 has them from sm_80; before that it keeps the FMA tile.
#pragma once
#include <mma.h>

namespace bt::gpu {

template <typename T, typename Native>
struct WmmaTile {
  template <typename Use, typename Layout>
  using Input = nvcuda::wmma::fragment<Use, kTile, kTile, kTile, Native, Layout>;
  typedef Input<nvcuda::wmma::matrix_a, nvcuda::wmma::row_major> Left;
  typedef Input<nvcuda::wmma::matrix_b, nvcuda::wmma::row_major> Right;
  typedef Input<nvcuda::wmma::matrix_b, nvcuda::wmma::col_major> RightTransposed;
  typedef nvcuda::wmma::fragment<nvcuda::wmma::accumulator, kTile, kTile, kTile, float> Sum;
  typedef Sum RowScale;

  template <typename Fragment>
  static BT_FN void load(Place, Fragment& operand, const T* corner, int pitch) {
    nvcuda::wmma::load_matrix_sync(operand, reinterpret_cast<const Native*>(corner), pitch);
  }

  static BT_FN void zero(Sum& sum) { nvcuda::wmma::fill_fragment(sum, 0.0f); }

  template <typename Fragment>
  static BT_FN void multiply_add(Sum& sum, const Left& a, const Fragment& b) {
    nvcuda::wmma::mma_sync(sum, a, b, sum);
  }

  static BT_FN void store(Place, const Sum& sum, float* corner, int pitch) {
    nvcuda::wmma::store_matrix_sync(corner, sum, pitch, nvcuda::wmma::mem_row_major);
  }

  // Which lane holds which element is unspecified, but alike for two sums: load the factors as one.
  static BT_FN void load(Place at, RowScale& scale, float* scratch, float factor) {
    stage(scratch + lane_of(at) * kPack, round_to(kF32, splat(factor)), kF32);
    warp_barrier();
    nvcuda::wmma::load_matrix_sync(scale, scratch, kTile, nvcuda::wmma::mem_row_major);
    warp_barrier();
  }

  static BT_FN void scale_rows(Sum& sum, const RowScale& scale) {
    BT_UNROLL
    for (int i = 0; i < Sum::num_elements; ++i) sum.x[i] *= scale.x[i];
  }
};

template <>
struct TileFor<f16> {
  typedef WmmaTile<f16, __half> type;
};

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
template <>
struct TileFor<bf16> {
  typedef WmmaTile<bf16, __nv_bfloat16> type;
};
#endif

}  // namespace bt::gpu
