#include "host/library.h"
#include "host/reduction.h"
#include "ops/norm/channel_norm_reduction.h"

namespace bt {
namespace {

void check_layer(const Check& check, const Tensor& x, const OptionalTensor& weight, double eps) {
  check.has_rows("x", x);
  check.floating("weight", weight, {x.sym_size(-1)});
  check.at_least("eps", eps, 0);
}

Tensor layer_norm(const Tensor& x, const OptionalTensor& weight, const OptionalTensor& bias, double eps) {
  const Check check("layer_norm", "x", x);
  check_layer(check, x, weight, eps);
  check.floating("bias", bias, {x.sym_size(-1)});
  const Tensor y = allocate(x);
  if (check.fake()) return y;
  run_lines(check, lines_of<LayerNorm>(), x.sizes(),
            {.in = {x, {weight, 1}, {bias, 0}}, .out = {y}, .settings = {{eps}}});
  return y;
}

// The statistics cost little to find again, beside a row that is in cache. The last two results are wide.
std::tuple<Tensor, Tensor, Tensor> layer_norm_backward(const Tensor& grad, const Tensor& x,
                                                       const OptionalTensor& weight, double eps, bool affine_grads) {
  const Check check("_layer_norm_backward", "x", x);
  check_layer(check, x, weight, eps);
  check.twin("grad", grad, x);
  const auto vector = [&](const SymInt& size) { return allocate(x, {affine_grads ? size : 0}, arithmetic_type(x)); };
  const Tensor grad_x = allocate(x), grad_weight = vector(x.sym_size(-1)), grad_bias = vector(x.sym_size(-1));
  if (check.fake()) return {grad_x, grad_weight, grad_bias};

  const i64 count = row_count(x), width = x.size(-1);
  const Tensor rows = x.reshape({count, width}), grads = grad.reshape({count, width});
  const Tensor centre = vector(count), rstd = vector(count), shift = vector(count);
  run_lines(check, lines_of<LayerNormBackward>(), rows.sizes(),
            {.in = {rows, {weight, 1}, grads},
             .out = {grad_x.view({count, width})},
             .result = {centre, rstd, shift},
             .settings = {{eps}}});
  if (affine_grads) {
    sum_lines(
        check, lines_of<LayerNormSums>(), {width, count},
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
