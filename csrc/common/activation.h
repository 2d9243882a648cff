// Activations and their first two derivatives. V is a GPU thread's float or a CPU vector.
#pragma once
#include "common/vec_math.h"

namespace bt {

enum Activation : int { kIdentity, kRelu, kGelu, kGeluExact, kSilu, kQuickGelu };

namespace math {

// sigmoid(x) and 1 - sigmoid(x), the second without cancellation.
template <typename V>
struct Logistic {
  V value, complement;
};

template <typename V>
BT_FN Logistic<V> logistic(V x) {
  const V odds = math::exp_of_negative(V(0) - math::abs(x)), more = V(1) / (V(1) + odds), less = odds * more;
  return {math::select(x < V(0), less, more), math::select(x < V(0), more, less)};
}

// The standard normal distribution's mass beyond a >= 0, given gaussian(a). It is t P(t) exp(-a^2 / 2) with
// t = 1 / (1 + 0.3 a); P is a minimax fit with a relative error of 1.7e-7 on [0, 14.5].
template <typename V>
BT_FN V normal_tail(V a, V gaussian) {
  const V t = V(1) / math::fma(a, V(0.3f), V(1));
  V p = math::fma(V(0.0354242277f), t, V(-0.15616037f));
  p = math::fma(p, t, V(0.204559893f));
  p = math::fma(p, t, V(-0.0520367076f));
  p = math::fma(p, t, V(0.127693114f));
  p = math::fma(p, t, V(0.100175563f));
  p = math::fma(p, t, V(0.120712195f));
  p = math::fma(p, t, V(0.119632004f));
  return p * t * gaussian;
}

// The smooth activations are x gate(x). This is the gate with its first two derivatives.
template <typename V>
struct Gate {
  V value, slope, curvature;
};

// The gate sigmoid(u), from u and its two derivatives.
template <typename V>
BT_FN Gate<V> logistic_gate(V u, V slope, V curvature) {
  const Logistic<V> s = logistic(u);
  const V sigmoid_slope = s.value * s.complement;
  return {s.value, sigmoid_slope * slope, sigmoid_slope * ((s.complement - s.value) * slope * slope + curvature)};
}

// The standard normal distribution function.
template <typename V>
BT_FN Gate<V> normal_gate(V x) {
  const V a = math::at_most(math::abs(x), V(40)), gaussian = math::gaussian(a), tail = normal_tail(a, gaussian);
  const V density = V(BT_REAL(0.3989422804014327)) * gaussian;
  return {math::select(x < V(0), tail, V(1) - tail), density, V(0) - x * density};
}

// The tanh form of GELU: (1 + tanh(u)) / 2 = sigmoid(2u), where 2u = LINEAR x + CUBIC x^3.
#define BT_GELU_LINEAR BT_REAL(1.5957691216057308)
#define BT_GELU_CUBIC BT_REAL(0.07135481627260025)

template <typename V>
BT_FN Gate<V> gate(Activation kind, V x) {
  if (kind == kSilu) return logistic_gate(x, V(1), V(0));
  if (kind == kQuickGelu) return logistic_gate(V(BT_REAL(1.702)) * x, V(BT_REAL(1.702)), V(0));
  // These gates are flat long before this bound, which keeps 0 * inf out of the derivatives.
  x = math::clamp(x, V(-1000), V(1000));
  if (kind == kGeluExact) return normal_gate(x);
  const V linear = V(BT_GELU_LINEAR), rate = V(BT_GELU_CUBIC) * x;
  return logistic_gate(x * math::fma(rate, x, linear), math::fma(V(3) * rate, x, linear), V(6) * rate);
}

template <typename V>
BT_FN V silu(V x) {
  return x / (V(1) + math::exp(V(0) - x));
}

template <typename V>
BT_FN V sigmoid(V x) {
  return V(1) / (V(1) + math::exp(V(0) - x));
}

template <typename V>
BT_FN V elu(V x, V alpha) {
  return math::select(x < V(0), alpha * math::expm1_of_negative(x), x);
}

template <typename V>
BT_FN V leaky_relu(V x, V slope) {
  return math::select(x > V(0), x, slope * x);
}

// An exponent that overflows gives a gate of exactly 0 or 1, so the largest inputs need no care.
template <typename V>
BT_FN V activate(Activation kind, V x) {
  if (kind == kIdentity) return x;
  if (kind == kRelu) return math::select(x < V(0), V(0), x);
  if (kind == kGeluExact) return x * normal_gate(x).value;
  if (kind == kSilu) return silu(x);
  const V rate = kind == kGelu ? math::fma(V(-BT_GELU_CUBIC) * x, x, V(-BT_GELU_LINEAR)) : V(-BT_REAL(1.702));
  return x / (V(1) + math::exp(rate * x));
}

// The derivative of order 1 or 2.
template <typename V>
BT_FN V activation_derivative(Activation kind, int order, V x) {
  if (kind == kIdentity) return V(order == 1 ? 1.0f : 0.0f);
  if (kind == kRelu) return order == 1 ? math::select(x <= V(0), V(0), V(1)) : V(0);
  const Gate<V> g = gate(kind, x);
  return order == 1 ? math::fma(x, g.slope, g.value) : math::fma(x, g.curvature, V(2) * g.slope);
}

}  // namespace math
}  // namespace bt
