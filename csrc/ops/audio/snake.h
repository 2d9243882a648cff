// The snake activation, x + sin^2(alpha x) / (beta + 1e-9), and its derivatives. V is a GPU thread's float or a CPU
// vector.
//
// In float32 the angle is never formed, because at 1e4 its rounding alone is 5e-4. alpha / pi is held in two floats,
// and a fused multiply-add takes the whole periods off the exact product with x. That is also cheaper than a sine.
#pragma once
#include "common/vec_math.h"

namespace bt {
namespace math {

template <typename V>
struct Rate {
  V high, low;
};

// a b - c, rounded once.
BT_FN float fused_difference(float a, float b, float c) { return math::fma(a, b, -c); }

#if defined(BT_ISA)
BT_FN Vec<float> fused_difference(Vec<float> a, Vec<float> b, Vec<float> c) {
#if defined(BT_FUSED_MULTIPLY_ADD)
  return at::vec::fmsub(a, b, c);
#else
  float lanes[3][Vec<float>::size()];
  a.store(lanes[0]);
  b.store(lanes[1]);
  c.store(lanes[2]);
  for (int i = 0; i < Vec<float>::size(); ++i) lanes[0][i] = fused_difference(lanes[0][i], lanes[1][i], lanes[2][i]);
  return Vec<float>::loadu(lanes[0]);
#endif
}

// In float64 a phase is just the angle.
BT_FN Rate<Vec<double>> rate_of(Vec<double> alpha) { return {alpha, Vec<double>(0)}; }
BT_FN Vec<double> phase_of(Vec<double> x, Rate<Vec<double>> rate) { return x * rate.high; }
BT_FN Vec<double> sine_at(Vec<double> phase) { return phase.sin(); }
BT_FN Vec<double> cosine_at(Vec<double> phase) { return phase.cos(); }
#endif

template <typename V>
BT_FN Rate<V> rate_of(V alpha) {
  const V per_pi(0.318309873f), high = alpha * per_pi;
  return {high, math::fma(alpha, V(1.28412767e-08f), fused_difference(alpha, per_pi, high))};
}

// alpha x / pi, less the nearest whole number. The second rounding matters once floats are more than 1 apart.
template <typename V>
BT_FN V phase_of(V x, Rate<V> rate) {
  const V rest = math::fma(x, rate.low, fused_difference(x, rate.high, math::round_to_even(x * rate.high)));
  return rest - math::round_to_even(rest);
}

// sin(pi r) for |r| <= 1/2, a minimax polynomial with a relative error of 3e-8.
template <typename V>
BT_FN V sine_at(V r) {
  const V square = r * r;
  V p = math::fma(V(0.07976906f), square, V(-0.599404037f));
  p = math::fma(p, square, V(2.55026484f));
  p = math::fma(p, square, V(-5.16772079f));
  return math::fma(p, square, V(3.14159274f)) * r;
}

template <typename V>
BT_FN V cosine_at(V r) {
  return sine_at(V(0.5f) - math::abs(r));
}

// What is worked out once from a channel's alpha and beta.
template <typename V>
struct SnakeConstants {
  Rate<V> rate;
  V inverse_beta, alpha_over_beta;  // with 1e-9 added to beta
};

template <typename V>
BT_FN SnakeConstants<V> snake_constants(V alpha, V beta) {
  const V inverse_beta = V(1) / (beta + V(BT_REAL(1e-9)));
  return {rate_of(alpha), inverse_beta, alpha * inverse_beta};
}

template <typename V>
BT_FN V snake(V x, V phase, SnakeConstants<V> constants) {
  const V sine = sine_at(phase);
  return math::fma(sine * constants.inverse_beta, sine, x);
}

template <typename V>
BT_FN V snake(V x, SnakeConstants<V> constants) {
  return snake(x, phase_of(x, constants.rate), constants);
}

// An element's gradient, and its terms of the sums that snake_totals() takes.
template <typename V>
struct SnakeGradients {
  V x, alpha, beta;
};

template <typename V>
BT_FN SnakeGradients<V> snake_gradients(V grad, V x, V phase, SnakeConstants<V> constants) {
  const V sine = sine_at(phase), grad_sine = grad * sine;
  const V doubled = (grad_sine + grad_sine) * cosine_at(phase);
  return {math::fma(doubled, constants.alpha_over_beta, grad), doubled * x, grad_sine * sine};
}

template <typename V>
BT_FN SnakeGradients<V> snake_gradients(V grad, V x, SnakeConstants<V> constants) {
  return snake_gradients(grad, x, phase_of(x, constants.rate), constants);
}

// The parameters' gradients. Where alpha is `tied`, serving as beta too, it gets both.
template <typename V>
BT_FN SnakeGradients<V> snake_totals(V alpha_sum, V beta_sum, V inverse_beta, bool tied) {
  const V alpha = alpha_sum * inverse_beta, beta = V(0) - beta_sum * inverse_beta * inverse_beta;
  return {V(0), tied ? alpha + beta : alpha, beta};
}

}  // namespace math
}  // namespace bt
