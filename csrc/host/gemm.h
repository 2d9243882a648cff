// Chooses the tile and the splits of a product on our own GEMM core.
#pragma once
#include <algorithm>

#include "gpu/gemm.h"
#include "host/gpu_launch.h"
#include "host/product.h"

namespace bt {

// y[m, n] = epilogue(a product of this depth), with tiles of `type`. Calls launch(T{}, side, shape, partials) to start
// the kernel, with the side as a std::integral_constant. The kernel applies the epilogue unless the depth is split.
template <typename Launch>
void product_by_gemm(DType type, i64 depth, const Epilogue& epilogue, const Tensor& y, Launch&& launch) {
  // Enough warps to fill a large GPU, but each with a depth that outweighs its sums' way through memory.
  constexpr i64 kWarps = 2048, kMinDepth = 256, kMaxSplits = 16;
  const auto with_side = [&]<typename T, int kSide>(T, std::integral_constant<int, kSide> side) {
    gpu::GemmShape shape = {y.size(0), y.size(1), depth, 1};
    const i64 warps = gemm_blocks(shape, kSide) * gpu::Gemm<T, kSide>::kThreads / gpu::kWarp;
    shape.splits = int(std::clamp<i64>(min(kWarps / warps, depth / kMinDepth), 1, kMaxSplits));
    const Tensor partials = shape.splits > 1 ? allocate(y, {shape.splits, shape.m, shape.n}, at::kFloat) : Tensor();
    launch(T{}, side, shape, partials);
    if (partials.defined()) finish_product(partials, epilogue, y);
  };
  const bool large = min(y.size(0), y.size(1)) > gpu::kSmallGemm &&
                     gpu::has_room_for(sizeof(gpu::Gemm<bf16, gpu::kLargeGemm>::Shared), y);
  if (large && type != kF32)
    return gpu::with_half_type(type, [&](auto t) { with_side(t, std::integral_constant<int, gpu::kLargeGemm>{}); });
  gpu::with_storage_type(type, [&](auto t) { with_side(t, std::integral_constant<int, gpu::kSmallGemm>{}); });
}

}  // namespace bt
