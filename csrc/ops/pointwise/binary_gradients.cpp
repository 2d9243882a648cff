#include "host/gradient.h"

namespace bt {
namespace {

using at::Scalar;

Tensor monomial(const Tensor& a, const Tensor& b, const Tensor& divisor, int64_t power, const Scalar& factor,
                at::ScalarType dtype) {
  static const Op op("_monomial");
  const auto optional = [](const Tensor& t) { return t.defined() ? OptionalTensor(t) : std::nullopt; };
  return op(a, optional(b), optional(divisor), power, factor, dtype);
}

Tensor product(const Tensor& a, const Tensor& b) {
  static const Op op("mul", "Tensor");
  return op(a, b);
}

Tensor scaled(const Tensor& a, const Scalar& factor) {
  static const Op op("mul", "Scalar");
  return op(a, factor);
}

// Under torch.compile a factor may be symbolic.
Scalar times(int64_t n, const Scalar& factor) {
  if (factor.isSymInt()) return factor.toSymInt() * n;
  return factor.isSymFloat() ? Scalar(factor.toSymFloat() * double(n)) : Scalar(factor.toDouble() * double(n));
}

bool has_shape(const Tensor& t, c10::SymIntArrayRef shape) { return t.sym_sizes() == shape; }

at::ScalarType widened(at::ScalarType dtype) { return c10::promoteTypes(dtype, at::kFloat); }

// The gradient of an input that was broadcast. Autograd rounds it to the input's dtype, and nothing rounds it before.
Tensor summed_to(const Tensor& grad, const Backward::Input& input) {
  if (has_shape(grad, input.shape)) return grad;
  const i64 added = grad.dim() - i64(input.shape.size());
  at::DimVector dims;
  for (i64 d = 0; d < grad.dim(); ++d) {
    if (d < added || input.shape[d - added] == 1) dims.push_back(d);
  }
  const at::ScalarType dtype = grad.scalar_type();
  return grad.sum(dims, false, input.dtype == dtype ? dtype : widened(dtype)).reshape_symint(input.shape);
}

// The gradient of input i, which is `factor * a * b / divisor ** power` at the result's shape, rounded once.
Tensor term(const Backward& call, size_t i, const Tensor& a, const Tensor& b = {}, const Tensor& divisor = {},
            int64_t power = 0, const Scalar& factor = 1) {
  const Backward::Input& input = call.inputs[i];
  if (!input.wanted) return {};
  const bool plain = !divisor.defined() && !factor.isSymbolic() && factor.toDouble() == 1;
  if (plain && !b.defined()) return summed_to(a, input);
  // A float64 input of a narrower result is 0-d, and may be on the CPU beside a device that lacks float64.
  const at::ScalarType wide = widened(call.grad().scalar_type());
  const bool whole = has_shape(call.grad(), input.shape) && input.dtype != at::kDouble && wide != at::kDouble;
  const at::ScalarType dtype = whole ? input.dtype : wide;
  // A plain product is a lighter kernel.
  if (!divisor.defined() && a.scalar_type() == dtype) {
    if (!b.defined()) return summed_to(scaled(a, factor), input);
    if (plain && b.scalar_type() == dtype) return summed_to(product(a, b), input);
  }
  return summed_to(monomial(a, b, divisor, power, factor, dtype), input);
}

template <int kSign>
Tensors sum_backward(const Backward& call) {
  Tensors grads{term(call, 0, call.grad())};
  if (call.inputs.size() == 2)
    grads.push_back(term(call, 1, call.grad(), {}, {}, 0, times(kSign, call.options[0].toScalar())));
  return grads;
}

Tensor if_wanted(const Tensor& by, const Tensor& t) { return by.defined() && by.requires_grad() ? t : Tensor(); }

Tensors save_factors(const Tensors& inputs, const Tensors&) {
  return {if_wanted(inputs[1], inputs[0]), if_wanted(inputs[0], inputs[1])};
}

Tensors product_backward(const Backward& call) {
  // The other is the more often broadcast. Summed first, its product leaves its memory to self's.
  const Tensor grad_other = term(call, 1, call.grad(), call.saved[0]);
  return {term(call, 0, call.grad(), call.saved[1]), grad_other};
}

Tensors save_fraction(const Tensors& inputs, const Tensors&) { return {if_wanted(inputs[1], inputs[0]), inputs[1]}; }

Tensors fraction_backward(const Backward& call) {
  const Tensor &self = call.saved[0], &other = call.saved[1];
  const Tensor grad_other = term(call, 1, self, call.grad(), other, 2, -1);
  return {term(call, 0, call.grad(), {}, other, 1), grad_other};
}

Tensors scaled_backward(const Backward& call) { return {scaled(call.grad(), call.options[0].toScalar())}; }

Tensors divided_backward(const Backward& call) {
  static const Op op("div", "Scalar");
  return {op(call.grad(), call.options[0])};
}

Tensors monomial_backward(const Backward& call) {
  const Tensor &grad = call.grad(), &a = call.saved[0], &b = call.saved[1], &divisor = call.saved[2];
  const int64_t power = call.options[0].toInt();
  const Scalar factor = call.options[1].toScalar();
  Tensor grad_divisor;
  if (call.inputs[2].wanted) {
    const Tensor rest = b.defined() ? monomial(grad, b, {}, 0, 1, widened(grad.scalar_type())) : grad;
    grad_divisor = term(call, 2, a, rest, divisor, power + 1, times(-power, factor));
  }
  return {term(call, 0, grad, b, divisor, power, factor), term(call, 1, grad, a, divisor, power, factor), grad_divisor};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  for (const char* name : {"add.Tensor", "add.Scalar"}) define_gradient(m, name, save_nothing, sum_backward<1>);
  for (const char* name : {"sub.Tensor", "sub.Scalar"}) define_gradient(m, name, save_nothing, sum_backward<-1>);
  define_gradient(m, "mul.Tensor", save_factors, product_backward);
  define_gradient(m, "div.Tensor", save_fraction, fraction_backward);
  define_gradient(m, "mul.Scalar", save_nothing, scaled_backward);
  define_gradient(m, "div.Scalar", save_nothing, divided_backward);
  define_gradient(m, "_monomial", save_inputs, monomial_backward);
}

}  // namespace bt
