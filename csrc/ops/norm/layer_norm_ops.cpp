#include "host/library.h"
#include "host/reduction.h"
#include "ops/norm/layer_norm_reduction.h"

namespace bt {
namespace {

void check_layer(const Check& check, const Tensor& x, const OptionalTensor& weight, double eps) {
  check.has_last_dim("x", x);
  check.floating("weight", weight, {x.sym_size(-1)});
  check.at_least("eps", eps, 0);
}

Tensor layer_norm(const Tensor& x, const OptionalTensor& weight, const OptionalTensor& bias, double eps) {
  const Check check("layer_norm", "x", x);
  check_layer(check, x, weight, eps);
  check.floating("bias", bias, {x.sym_size(-1)});
  const Tensor y = allocate(x);
  if (check.fake()) return y;
  run_reduction(check, reduction_kernels<LayerNorm>(), x.sizes(),
                {.in = {x, {weight, 1}, {bias, 0}}, .out = {y}, .settings = {.scalar = {eps}}});
  return y;
}

// The statistics are computed again, which costs little once a row is in cache. The gradients of the weight and the
// bias are in the arithmetic type.
std::tuple<Tensor, Tensor, Tensor> layer_norm_backward(const Tensor& grad, const Tensor& x,
                                                       const OptionalTensor& weight, double eps, bool affine_grads) {
  const Check check("_layer_norm_backward", "x", x);
  check_layer(check, x, weight, eps);
  check.same_dtype_and_shape("grad", grad, x);
  const auto vector = [&](const SymInt& size) { return allocate(x, {affine_grads ? size : 0}, arithmetic_type(x)); };
  const Tensor grad_x = allocate(x), grad_weight = vector(x.sym_size(-1)), grad_bias = vector(x.sym_size(-1));
  if (check.fake()) return {grad_x, grad_weight, grad_bias};

  const i64 count = row_count(x), width = x.size(-1);
  const Tensor rows = x.reshape({count, width}), grads = grad.reshape({count, width});
  const Tensor centre = vector(count), rstd = vector(count), shift = vector(count);
  run_reduction(check, reduction_kernels<LayerNormBackward>(), rows.sizes(),
                {.in = {rows, {weight, 1}, grads},
                 .out = {grad_x.view({count, width})},
                 .result = {centre, rstd, shift},
                 .settings = {.scalar = {eps}}});
  if (affine_grads) {
    run_chunked_sum(
        check, reduction_kernels<LayerNormSums>(), {width, count},
        {.in = {rows.t(), grads.t(), centre, rstd, shift}, .result = {grad_weight, grad_bias}, .across = width > 1});
  }
  return {grad_x, grad_weight, grad_bias};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  define(m, "layer_norm(Tensor x, Tensor? weight=None, Tensor? bias=None, float eps=1e-05) -> Tensor", layer_norm);
  define(m,
         "_layer_norm_backward(Tensor grad, Tensor x, Tensor? weight, float eps, bool affine_grads) -> (Tensor, "
         "Tensor, Tensor)",
         layer_norm_backward);
}

}  // namespace bt
