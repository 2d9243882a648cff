#include "ops/pointwise/activation_ops.h"

#include <algorithm>

#include "host/basic_pointwise.h"
#include "host/layout.h"
#include "host/library.h"
#include "host/pointwise.h"
#include "ops/pointwise/activation_pointwise.h"

namespace bt {
namespace {

constexpr const char* kActivationNames[] = {"none",       "relu", "gelu",    "gelu_exact", "silu",
                                            "quick_gelu", "tanh", "sigmoid", "elu",        "leaky_relu"};

// Parameter is empty, or double for an activation that has one.
template <int kKind, typename... Parameter>
Tensor activate(const Tensor& x, Parameter... parameter) {
  const Check check(kActivationNames[kKind], "x", x);
  const Tensor y = allocate_following(x);
  if (!check.fake()) pointwise<Activate<kKind>>(check, y.sizes(), {y}, {x}, {.scalar = {parameter...}});
  return y;
}

Tensor activation_backward(const Tensor& grad, const Tensor& x, std::string_view activation, int64_t order,
                           double parameter) {
  const Check check("_activation_backward", "x", x);
  check.same_dtype_and_shape("grad", grad, x);
  const int kind =
      std::find(std::begin(kActivationNames), std::end(kActivationNames), activation) - std::begin(kActivationNames);
  check.that(kind <= kLeakyRelu, "activation", "must be none or the name of one, got '", activation, "'");
  check.that(order == 1 || order == 2, "order", "must be 1 or 2, got ", order);
  const Tensor out = allocate_following(x);
  if (!check.fake()) {
    pointwise<ActivationBackward>(check, x.sizes(), {out}, {grad, x},
                                  {.scalar = {parameter}, .mode = {kind, order == 2}});
  }
  return out;
}

// The result's shape. A gated unit takes two tensors, or the two halves of one.
Shape check_gated(const Check& check, const Tensor& x, const OptionalTensor& other) {
  check.floating("other", other, x.sym_sizes());
  if (given(other)) return Shape(x.sym_sizes().begin(), x.sym_sizes().end());
  check.has_last_dim("x", x);
  check.that((x.sym_size(-1) % 2).sym_eq(0), "x", "must have an even last dimension, got shape ", x.sym_sizes());
  return with_last(x, x.sym_size(-1) / 2);
}

// What is activated, and what multiplies that. Of one tensor, SwiGLU activates the first half and GEGLU the second.
std::pair<PointwiseArg, PointwiseArg> gate_and_value(Activation kind, const Tensor& x, const Tensor* other) {
  if (other) return {x, *other};
  const PointwiseArg first(x), second(x, x.size(-1) / 2);
  return kind == kSilu ? std::pair(first, second) : std::pair(second, first);
}

template <Activation kKind>
Tensor gated(const Tensor& x, const OptionalTensor& other) {
  const Check check(kKind == kSilu ? "swiglu" : kKind == kGelu ? "geglu" : "geglu_exact", "x", x);
  const Tensor y = allocate(x, check_gated(check, x, other));
  if (check.fake()) return y;
  const auto [gate, value] = gate_and_value(kKind, x, given(other) ? &*other : nullptr);
  pointwise<Gated<kKind>>(check, y.sizes(), {y}, {gate, value});
  return y;
}

std::tuple<Tensor, Tensor> gated_backward(Activation kind, const Tensor& grad, const Tensor& x,
                                          const OptionalTensor& other) {
  const Check check(kind == kSilu ? "_swiglu_backward" : "_geglu_backward", "x", x);
  check.dtype("grad", grad, x.scalar_type());
  check.shape("grad", grad, check_gated(check, x, other));
  const Tensor grad_x = allocate(x), grad_other = given(other) ? allocate(*other) : empty_placeholder(x);
  if (!check.fake()) {
    const auto [gate, value] = gate_and_value(kind, x, given(other) ? &*other : nullptr);
    const auto [grad_gate, grad_value] = gate_and_value(kind, grad_x, given(other) ? &grad_other : nullptr);
    const auto run = kind == kSilu ? pointwise<SwigluBackward> : pointwise<GegluBackward>;
    run(check, grad.sizes(), {grad_gate, grad_value}, {grad, gate, value}, {.mode = {kind == kGeluExact}});
  }
  return {grad_x, grad_other};
}

std::tuple<Tensor, Tensor> swiglu_backward(const Tensor& grad, const Tensor& x, const OptionalTensor& other) {
  return gated_backward(kSilu, grad, x, other);
}

std::tuple<Tensor, Tensor> geglu_backward(const Tensor& grad, const Tensor& x, const OptionalTensor& other,
                                          bool exact) {
  return gated_backward(exact ? kGeluExact : kGelu, grad, x, other);
}

}  // namespace

void activate_into(const Check& check, Activation activation, const Tensor& x, const Tensor& y) {
  const auto run = [&]<typename Functor>(Functor) { pointwise<Functor>(check, y.sizes(), {y}, {x}); };
  switch (activation) {
    case kIdentity: return;
    case kRelu: return run(Activate<kRelu>{});
    case kGelu: return run(Activate<kGelu>{});
    case kGeluExact: return run(Activate<kGeluExact>{});
    case kSilu: return run(Activate<kSilu>{});
    case kQuickGelu: return run(Activate<kQuickGelu>{});
  }
}

void gate_halves_into(const Check& check, Activation activation, const Tensor& x, const Tensor& y) {
  const auto run = [&]<typename Functor>(Functor) { pointwise<Functor>(check, y.sizes(), {y}, {x, {x, y.size(-1)}}); };
  if (activation == kSilu) return run(Gated<kSilu>{});
  if (activation == kGelu) return run(Gated<kGelu>{});
  if (activation == kGeluExact) return run(Gated<kGeluExact>{});
  const Tensor gates = x.narrow(-1, 0, y.size(-1));
  activate_into(check, activation, gates, gates);
  run(Multiply{});
}

void gate_by_silu(const Check& check, const Tensor& gate, const Tensor& y) {
  pointwise<Gated<kSilu>>(check, y.sizes(), {y}, {gate, y});
}

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  const std::vector tags = {at::Tag::pointwise};
  define(m, "relu(Tensor x) -> Tensor", activate<kRelu>, tags);
  define(m, "tanh(Tensor x) -> Tensor", activate<kTanh>, tags);
  define(m, "sigmoid(Tensor x) -> Tensor", activate<kSigmoid>, tags);
  define(m, "silu(Tensor x) -> Tensor", activate<kSilu>, tags);
  define(m, "gelu(Tensor x) -> Tensor", activate<kGelu>, tags);
  define(m, "gelu_exact(Tensor x) -> Tensor", activate<kGeluExact>, tags);
  define(m, "quick_gelu(Tensor x) -> Tensor", activate<kQuickGelu>, tags);
  define(m, "elu(Tensor x, float alpha=1.) -> Tensor", activate<kElu, double>, tags);
  define(m, "leaky_relu(Tensor x, float negative_slope=0.01) -> Tensor", activate<kLeakyRelu, double>, tags);
  define(m, "_activation_backward(Tensor grad, Tensor x, str activation, int order, float parameter=0.) -> Tensor",
         activation_backward, tags);

  // Not tagged: with one tensor, the result is half as wide.
  define(m, "swiglu(Tensor x, Tensor? other=None) -> Tensor", gated<kSilu>);
  define(m, "geglu(Tensor x, Tensor? other=None) -> Tensor", gated<kGelu>);
  define(m, "geglu_exact(Tensor x, Tensor? other=None) -> Tensor", gated<kGeluExact>);
  define(m, "_swiglu_backward(Tensor grad, Tensor x, Tensor? other) -> (Tensor, Tensor)", swiglu_backward);
  define(m, "_geglu_backward(Tensor grad, Tensor x, Tensor? other, bool exact) -> (Tensor, Tensor)", geglu_backward);
}

}  // namespace bt
