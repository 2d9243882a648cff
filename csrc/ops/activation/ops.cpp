#include "core/library.h"
#include "core/pointwise.h"
#include "ops/activation/activation_pointwise.h"

namespace bt {
namespace {

// The result's shape. A gated unit takes two tensors, or the two halves of one.
Shape check_gated(const Check& check, const Tensor& x, const OptionalTensor& other) {
  check.floating("other", other, x.sym_sizes());
  if (given(other)) return Shape(x.sym_sizes().begin(), x.sym_sizes().end());
  check.has_rows("x", x);
  check.that((x.sym_size(-1) % 2).sym_eq(0), "x", "must have an even last dimension, got shape ", x.sym_sizes());
  return with_last(x, x.sym_size(-1) / 2);
}

Slot second_half(const Tensor& t) { return {t, t.size(-1) / 2}; }

Tensor swiglu(const Tensor& x, const OptionalTensor& other) {
  const Check check("swiglu", "x", x);
  const Tensor y = allocate(x, check_gated(check, x, other));
  if (!check.fake()) pointwise<Swiglu>(check, y.sizes(), {y}, {x, given(other) ? Slot(*other) : second_half(x)});
  return y;
}

std::tuple<Tensor, Tensor> swiglu_backward(const Tensor& grad, const Tensor& x, const OptionalTensor& other) {
  const Check check("_swiglu_backward", "x", x);
  check.dtype("grad", grad, x.scalar_type());
  check.shape("grad", grad, check_gated(check, x, other));
  const Tensor grad_x = allocate(x), grad_other = given(other) ? allocate(*other) : nothing(x);
  if (!check.fake()) {
    pointwise<SwigluBackward>(check, grad.sizes(), {grad_x, given(other) ? Slot(grad_other) : second_half(grad_x)},
                              {grad, x, given(other) ? Slot(*other) : second_half(x)});
  }
  return {grad_x, grad_other};
}

Tensor activation_backward(const Tensor& grad, const Tensor& x, std::string_view activation, int64_t order) {
  const Check check("_activation_backward", "x", x);
  check.twin("grad", grad, x);
  const Activation kind = check.activation("activation", activation);
  check.that(order == 1 || order == 2, "order", "must be 1 or 2, got ", order);
  const Tensor out = allocate(x);
  if (!check.fake()) pointwise<ActivationBackward>(check, x.sizes(), {out}, {grad, x}, {.mode = {kind, int(order)}});
  return out;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  define(m, "swiglu(Tensor x, Tensor? other=None) -> Tensor", swiglu);
  define(m, "_swiglu_backward(Tensor grad, Tensor x, Tensor? other) -> (Tensor, Tensor)", swiglu_backward);
  define(m, "_activation_backward(Tensor grad, Tensor x, str activation, int order) -> Tensor", activation_backward);
}

}  // namespace bt
