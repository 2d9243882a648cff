#pragma once
#include "common/activation.h"
#include "host/dense_functor.h"
#include "host/pointwise_functor.h"

namespace bt {

// The activations that `linear` cannot fuse. Their numbers follow those of enum Activation.
BT_CONST int kTanh = kQuickGelu + 1, kSigmoid = kTanh + 1, kElu = kTanh + 2, kLeakyRelu = kTanh + 3;

// `alpha` is elu's, or leaky_relu's negative slope.
template <int kKind>
struct Activate {
  BT_INPUTS(x)
  BT_SCALARS(alpha)
  BT_OUTPUTS(y)
  BT_APPLY {
    if (kKind < kTanh) out.y = math::activate(Activation(kKind), in.x);
    if (kKind == kTanh) out.y = math::tanh(in.x);
    if (kKind == kSigmoid) out.y = math::sigmoid(in.x);
    if (kKind == kElu) out.y = math::elu(in.x, scalar.alpha);
    if (kKind == kLeakyRelu) out.y = math::leaky_relu(in.x, scalar.alpha);
  }
};
BT_POINTWISE(Activate<kRelu>)
BT_POINTWISE(Activate<kGelu>)
BT_POINTWISE(Activate<kGeluExact>)
BT_POINTWISE(Activate<kSilu>)
BT_POINTWISE(Activate<kQuickGelu>)
BT_POINTWISE(Activate<kTanh>)
BT_POINTWISE(Activate<kSigmoid>)
BT_POINTWISE(Activate<kElu>)
BT_POINTWISE(Activate<kLeakyRelu>)

// grad f'(x), or with `second_order` grad times the derivative of f' with respect to x. For tanh and sigmoid, x is the
// activation's result and not its argument. For relu it may be either.
struct ActivationBackward {
  BT_CONST int kUsualModes = (2 << kLeakyRelu) - 2;  // every kind but the identity
  BT_INPUTS(grad, x)
  BT_SCALARS(alpha)
  BT_MODES(kind, second_order)
  BT_OUTPUTS(grad_x)
  BT_APPLY {
    const V grad = in.grad, x = in.x;
    const bool first = mode.second_order == 0;
    if (mode.kind == kRelu) {
      out.grad_x = first ? math::select(x <= V(0), V(0), grad) : V(0);
    } else if (mode.kind == kLeakyRelu) {
      out.grad_x = first ? math::select(x > V(0), grad, grad * scalar.alpha) : V(0);
    } else if (mode.kind == kElu) {
      out.grad_x = math::select(x > V(0), first ? grad : V(0), grad * scalar.alpha * math::exp(x));
    } else if (mode.kind == kTanh) {
      out.grad_x = grad * (first ? (V(1) - x) * (V(1) + x) : V(-2) * x);
    } else if (mode.kind == kSigmoid) {
      out.grad_x = grad * (first ? x * (V(1) - x) : V(1) - V(2) * x);
    } else {
      out.grad_x = grad * math::activation_derivative(Activation(mode.kind), first ? 1 : 2, x);
    }
  }
};
BT_POINTWISE(ActivationBackward)

template <Activation kKind>
struct Gated {
  BT_INPUTS(gate, value)
  BT_OUTPUTS(y)
  BT_APPLY { out.y = math::activate(kKind, in.gate) * in.value; }
};
BT_POINTWISE(Gated<kSilu>)
BT_DENSE_POINTWISE(Gated<kSilu>)
BT_POINTWISE(Gated<kGelu>)
BT_DENSE_POINTWISE(Gated<kGelu>)
BT_POINTWISE(Gated<kGeluExact>)
BT_DENSE_POINTWISE(Gated<kGeluExact>)

// With s = sigmoid(gate), silu(gate) is gate s, and its derivative is s (1 + gate (1 - s)).
struct SwigluBackward {
  BT_INPUTS(grad, gate, value)
  BT_OUTPUTS(grad_gate, grad_value)
  BT_APPLY {
    const math::Logistic<V> s = math::logistic(in.gate);
    out.grad_gate = in.grad * in.value * (s.value * math::fma(in.gate, s.complement, V(1)));
    out.grad_value = in.grad * (in.gate * s.value);
  }
};
BT_POINTWISE(SwigluBackward)
BT_DENSE_POINTWISE(SwigluBackward)

// gelu(gate) is gate cdf(gate), where cdf is the normal distribution's, or its approximation by tanh.
struct GegluBackward {
  BT_CONST int kUsualModes = 3;  // both
  BT_INPUTS(grad, gate, value)
  BT_MODES(exact)
  BT_OUTPUTS(grad_gate, grad_value)
  BT_APPLY {
    const math::Gate<V> cdf = math::gate(mode.exact ? kGeluExact : kGelu, in.gate);
    out.grad_gate = in.grad * in.value * math::fma(in.gate, cdf.slope, cdf.value);
    out.grad_value = in.grad * (in.gate * cdf.value);
  }
};
BT_POINTWISE(GegluBackward)
BT_DENSE_POINTWISE(GegluBackward)

}  // namespace bt
