#include "host/product.h"

#include <ATen/Context.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>

#include "gpu/epilogue_gpu.h"
#include "host/gpu_launch.h"
#include "host/settings.h"

namespace bt {

Tensor float32_product(const Tensor& a, const Tensor& b) {
  const int capability = cuda_capability(a);
  const bool on_tensor_cores = a.scalar_type() == at::kHalf
                                   ? capability > 0 && !at::globalContext().allowFP16AccumulationCuBLAS()
                                   : a.scalar_type() == at::kBFloat16 && capability >= 80;
  if (on_tensor_cores && a.scalar_type() == b.scalar_type() && a.size(1) > 0) return at::mm(a, b, at::kFloat);
  return at::mm(a.to(at::kFloat), b.to(at::kFloat));
}

void finish_product(const Tensor& sums, const Epilogue& e, const Tensor& y) {
  const gpu::EpilogueParams p = {y.size(0),
                                 y.size(1),
                                 sums.dim() == 3 ? sums.size(0) : 1,
                                 describe(e.scales),
                                 describe(e.bias),
                                 describe(y),
                                 describe(e.pre.defined() ? OptionalTensor(e.pre) : std::nullopt),
                                 e.activation};
  gpu::launch<gpu::ProductEpilogue>(gpu::flat_blocks(p.rows, p.columns), p, sums, e.scales, e.bias, y, e.pre);
}

void product_by_aten(const Tensor& a, const Tensor& b, const Epilogue& e, Tensor y) {
  const at::ScalarType dtype = a.scalar_type();
  const bool gemm_does_it_all = y.scalar_type() == dtype && !given(e.scales) && e.activation == kIdentity &&
                                (!given(e.bias) || e.bias->scalar_type() == dtype);
  if (gemm_does_it_all) {
    if (given(e.bias)) {
      at::addmm_out(y, *e.bias, a, b);
    } else {
      at::mm_out(y, a, b);
    }
    return;
  }
  finish_product(float32_product(a, b), e, y);
}

}  // namespace bt
