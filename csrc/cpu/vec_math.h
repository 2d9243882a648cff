// The primitives of math/scalar.h, for a vector.
#pragma once
#include "cpu/vec.h"

namespace bt::math {

template <typename A>
using Vec = at::vec::Vectorized<A>;

template <typename A>
BT_FN Vec<A> fma(Vec<A> a, Vec<A> b, Vec<A> c) {
  return at::vec::fmadd(a, b, c);
}

template <typename A>
BT_FN Vec<A> select(Vec<A> condition, Vec<A> yes, Vec<A> no) {
  return Vec<A>::blendv(no, yes, condition);
}

template <typename A>
BT_FN Vec<A> clamp(Vec<A> x, Vec<A> low, Vec<A> high) {
  return at::vec::clamp(x, low, high);
}

template <typename A>
BT_FN Vec<A> abs(Vec<A> x) {
  return x.abs();
}

template <typename A>
BT_FN Vec<A> log(Vec<A> x) {
  return x.log();
}

template <typename A>
BT_FN Vec<A> rsqrt(Vec<A> x) {
  return x.rsqrt();
}

template <typename A>
BT_FN Vec<A> tanh(Vec<A> x) {
  return x.tanh();
}

namespace exp_parts {

// Adding this rounds to an integer n and leaves n + 127, the exponent field of 2^n, in the low bits.
inline constexpr float kRounder = 0x1.8p23f + 127;
inline constexpr float kLog2e = 1.44269504f;

BT_FN Vec<float> power_of_two(Vec<float> rounded) {
  return at::vec::cast<float>(at::vec::cast<int32_t>(rounded) << Vec<int32_t>(23));
}

// exp(x - n ln 2), by a minimax polynomial with a relative error of 3e-9.
BT_FN Vec<float> remainder(Vec<float> x, Vec<float> n) {
  using V = Vec<float>;
  const V r = fma(n, V(2.12194440e-4f), fma(n, V(-0.693359375f), x));
  V p = fma(V(0.00138145523f), r, V(0.00836873929f));
  p = fma(p, r, V(0.0416683902f));
  p = fma(p, r, V(0.166665204f));
  p = fma(p, r, V(0.499999934f));
  p = fma(p, r, V(1.0f));
  return fma(p, r, V(1.0f));
}

}  // namespace exp_parts

// Inline, unlike at::vec's, whose call into Sleef spills every vector register.
BT_FN Vec<float> exp(Vec<float> x) {
  using namespace exp_parts;
  using V = Vec<float>;
  x = math::clamp(x, V(-104.0f), V(89.0f));
  const V n = fma(x, V(kLog2e), V(kRounder)) - V(kRounder);
#if defined(CPU_CAPABILITY_AVX512)
  return _mm512_scalef_ps(remainder(x, n), n);
#else
  // 2^n in two factors, so that the product can be subnormal or infinite.
  const V half = fma(n, V(0.5f), V(kRounder));
  return remainder(x, n) * power_of_two(half) * power_of_two(n - (half - V(kRounder)) + V(kRounder));
#endif
}

// exp(x) for x <= 0, as in a softmax. Results under 1e-38 become 0: subnormals are slow to multiply.
BT_FN Vec<float> exp_of_negative(Vec<float> x) {
  using namespace exp_parts;
  using V = Vec<float>;
  x = at::vec::clamp_min(x, V(-88.0f));
  const V rounded = fma(x, V(kLog2e), V(kRounder));
  return remainder(x, rounded - V(kRounder)) * power_of_two(rounded);
}

BT_FN Vec<double> exp(Vec<double> x) { return x.exp(); }
BT_FN Vec<double> exp_of_negative(Vec<double> x) { return x.exp(); }
BT_FN Vec<double> normal_cdf(Vec<double> x) { return Vec<double>(0.5) * (x * Vec<double>(-0.7071067811865476)).erfc(); }

}  // namespace bt::math
