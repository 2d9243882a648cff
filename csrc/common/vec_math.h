// The primitives of common/scalar.h, for a CPU vector. Outside a CPU kernel, this adds nothing to that header.
#pragma once
#include "common/scalar.h"

#if defined(BT_ISA)
#include <ATen/cpu/vec/vec.h>

#include <limits>
#include <type_traits>

// Every 64-bit Arm processor has NEON, so there it is the baseline.
#if defined(__aarch64__)
#define BT_NEON
#endif
#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
#define BT_X86_VECTORS
#endif
#if defined(BT_X86_VECTORS) || defined(BT_NEON)
#define BT_FUSED_MULTIPLY_ADD  // at::vec's portable form rounds the product
#endif

namespace bt::math {

template <typename A>
using Vec = at::vec::Vectorized<A>;

template <typename A>
BT_FN Vec<A> fma(Vec<A> a, Vec<A> b, Vec<A> c) {
  return at::vec::fmadd(a, b, c);
}

template <typename A>
BT_FN Vec<A> select(Vec<A> condition, Vec<A> yes, Vec<A> no) {
#if defined(CPU_CAPABILITY_AVX512)
  if constexpr (std::is_same_v<A, float>) {
    return _mm512_castsi512_ps(_mm512_ternarylogic_epi32(_mm512_castps_si512(condition), _mm512_castps_si512(yes),
                                                         _mm512_castps_si512(no), 0xca));
  }
#endif
  return Vec<A>::blendv(no, yes, condition);
}

template <typename A>
BT_FN Vec<A> clamp(Vec<A> x, Vec<A> low, Vec<A> high) {
  return at::vec::clamp(x, low, high);
}

template <typename A>
BT_FN Vec<A> at_least(Vec<A> x, Vec<A> low) {
  return at::vec::clamp_min(x, low);
}

template <typename A>
BT_FN Vec<A> at_most(Vec<A> x, Vec<A> high) {
  return at::vec::clamp_max(x, high);
}

template <typename A>
BT_FN Vec<A> abs(Vec<A> x) {
  return x.abs();
}

template <typename A>
BT_FN Vec<A> round_to_even(Vec<A> x) {
#if defined(BT_NEON)
  if constexpr (std::is_same_v<A, float>) return vrndnq_f32(x);  // at::vec goes lane by lane
#endif
  return x.round();
}

template <typename A>
BT_FN Vec<A> sqrt(Vec<A> x) {
  return x.sqrt();
}

template <typename A>
BT_FN Vec<A> rsqrt(Vec<A> x) {
  return x.rsqrt();
}

// Bit i is set where lane i of a is at least that of b.
BT_FN u32 lanes_at_least(Vec<float> a, Vec<float> b) {
#if defined(CPU_CAPABILITY_AVX512)
  return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ);
#elif defined(CPU_CAPABILITY_AVX2)
  return _mm256_movemask_ps(a >= b);
#elif defined(BT_NEON)
  return vaddvq_u32(vcgeq_f32(a, b) & uint32x4_t{1, 2, 4, 8});
#else
  return ~u32(a.ge(b).zero_mask()) & ((1u << Vec<float>::size()) - 1);
#endif
}

namespace exp_parts {

// Adding this rounds to an integer n and leaves n + 127, the exponent field of 2^n, in the low bits.
inline constexpr float kRounder = 0x1.8p23f + 127;
inline constexpr float kLog2e = 1.44269504f;

BT_FN Vec<float> power_of_two(Vec<float> rounded) {
  return at::vec::cast<float>(at::vec::cast<int32_t>(rounded) << Vec<int32_t>(23));
}

// x - n ln 2.
BT_FN Vec<float> reduced(Vec<float> x, Vec<float> n) {
  return fma(n, Vec<float>(2.12194440e-4f), fma(n, Vec<float>(-0.693359375f), x));
}

// exp(r) is 1 + r + r^2 curve(r), a minimax polynomial with a relative error of 3e-9.
BT_FN Vec<float> curve(Vec<float> r) {
  using V = Vec<float>;
  V p = fma(V(0.00138145523f), r, V(0.00836873929f));
  p = fma(p, r, V(0.0416683902f));
  p = fma(p, r, V(0.166665204f));
  return fma(p, r, V(0.499999934f));
}

// exp(x - n ln 2).
BT_FN Vec<float> remainder(Vec<float> x, Vec<float> n) {
  const Vec<float> r = reduced(x, n), one(1.0f);
  return fma(fma(curve(r), r, one), r, one);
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

// exp(-x^2 / 2) for x up to 1000. One float of ln 2 is enough here, since the rounding of x^2 is the larger error.
BT_FN Vec<float> gaussian(Vec<float> x) {
  using V = Vec<float>;
  const V power = V(-0.5f) * x * x;
#if defined(CPU_CAPABILITY_AVX512)
  const V n = (power * V(exp_parts::kLog2e)).round(), r = fma(n, V(-0.693147181f), power);
  return _mm512_scalef_ps(fma(fma(exp_parts::curve(r), r, V(1.0f)), r, V(1.0f)), n);
#else
  // Results under 1e-38 become 0.
  const V clamped = at::vec::clamp_min(power, V(-88.0f)),
          rounded = fma(clamped, V(exp_parts::kLog2e), V(exp_parts::kRounder));
  const V r = fma(rounded - V(exp_parts::kRounder), V(-0.693147181f), clamped);
  return fma(fma(exp_parts::curve(r), r, V(1.0f)), r, V(1.0f)) * exp_parts::power_of_two(rounded);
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

// exp(x) - 1 for x <= 0, as 2^n (exp(r) - 1) + (2^n - 1).
BT_FN Vec<float> expm1_of_negative(Vec<float> x) {
  using namespace exp_parts;
  using V = Vec<float>;
  x = at::vec::clamp_min(x, V(-20.0f));
  const V rounded = fma(x, V(kLog2e), V(kRounder));
  const V r = reduced(x, rounded - V(kRounder)), scale = power_of_two(rounded);
  return fma(scale, fma(curve(r) * r, r, r), scale - V(1.0f));
}

BT_FN Vec<float> tanh(Vec<float> x) {
  using V = Vec<float>;
  const V e = expm1_of_negative(V(-2.0f) * x.abs());
  return (e / (e + V(2.0f))).abs() | (x & V(-0.0f));
}

// x is 2^n (1 + f) with 1 + f in [sqrt(1/2), sqrt(2)). log(1 + f) is f + f^2 P(f), with a relative error of 3e-8.
BT_FN Vec<float> log(Vec<float> x) {
  using V = Vec<float>;
#if defined(CPU_CAPABILITY_AVX512)
  // These give -inf for 0, and NaN below it, and they normalise subnormals.
  const V mantissa = _mm512_getmant_ps(x, _MM_MANT_NORM_1_2, _MM_MANT_SIGN_nan), exponent = _mm512_getexp_ps(x);
  const __mmask16 high = _mm512_cmp_ps_mask(mantissa, V(1.41421356f), _CMP_GE_OQ);
  const V f = V(_mm512_mask_mul_ps(mantissa, high, mantissa, V(0.5f))) - V(1.0f);
  const V n = _mm512_mask_add_ps(exponent, high, exponent, V(1.0f));
#else
  using Bits = Vec<int32_t>;
  constexpr int32_t kRootHalf = 0x3f3504f3;
  const V subnormal = x < V(0x1p-126f);
  const Bits bits = at::vec::cast<int32_t>(select(subnormal, x * V(0x1p23f), x).abs()) - Bits(kRootHalf);
  const V f = at::vec::cast<float>((bits & Bits(0x7fffff)) + Bits(kRootHalf)) - V(1.0f);
  // The exponent, converted by way of the low bits of 1.5 * 2^23.
  V n = at::vec::cast<float>((bits >> Bits(23)) + Bits(0x4b400000)) - V(0x1.8p23f) - (subnormal & V(23.0f));
  constexpr float kInfinite = std::numeric_limits<float>::infinity();
  n = select(x < V(kInfinite), select(x == V(0.0f), V(-kInfinite), n), x) | (x < V(0.0f));
#endif
  V p = fma(V(0.087349385f), f, V(-0.143076971f));
  p = fma(p, f, V(0.149180174f));
  p = fma(p, f, V(-0.165704891f));
  p = fma(p, f, V(0.199620664f));
  p = fma(p, f, V(-0.250017554f));
  p = fma(p, f, V(0.333339512f));
  p = fma(p, f, V(-0.499999911f));
  return fma(n, V(0.693147181f), fma(p * f, f, f));
}

#if defined(BT_FUSED_MULTIPLY_ADD)
namespace sine_parts {

// Three floats hold enough of pi up to here, given a fused multiply-add.
inline constexpr float kMax = 5e4f;

// For lanes that are too large for wave(). It is out of line, so that only the rare calls spill registers.
template <bool kCosine>
[[gnu::noinline, gnu::cold]] static Vec<float> by_library(Vec<float> x, Vec<float> y) {
  return select(x.abs() < Vec<float>(kMax), y, kCosine ? x.cos() : x.sin());
}

// |x| is n pi + r, with n a whole number for the sine and half an odd one for the cosine. sin(r) is
// r + r^3 P(r^2), with a relative error of 7e-9.
template <bool kCosine>
BT_FN Vec<float> wave(Vec<float> x) {
  using V = Vec<float>;
  const V size = x.abs(), rounder(0x1.8p23f), per_pi(0.318309886f);
  const V rounded = kCosine ? fma(size, per_pi, V(0.5f)) + rounder : fma(size, per_pi, rounder);
  const V n = kCosine ? rounded - rounder - V(0.5f) : rounded - rounder;
  const V r = fma(n, V(0x1.ee59dap-49f), fma(n, V(0x1.777a5cp-24f), fma(n, V(-0x1.921fb6p+1f), size)));
  const V square = r * r;
  V p = fma(V(2.60401725e-06f), square, V(-0.000198088441f));
  p = fma(p, square, V(0.00833305623f));
  p = fma(p, square, V(-0.166666597f));
  const V odd = at::vec::cast<float>(at::vec::cast<int32_t>(rounded) << Vec<int32_t>(31));
  const V y = math::clamp(fma(p * square, r, r), V(-1.0f), V(1.0f)) ^ (kCosine ? odd : odd ^ (x & V(-0.0f)));
  return __builtin_expect(lanes_at_least(size, V(kMax)) != 0, 0) ? by_library<kCosine>(x, y) : y;
}

}  // namespace sine_parts

BT_FN Vec<float> sin(Vec<float> x) { return sine_parts::wave<false>(x); }
BT_FN Vec<float> cos(Vec<float> x) { return sine_parts::wave<true>(x); }
#else
BT_FN Vec<float> sin(Vec<float> x) { return x.sin(); }
BT_FN Vec<float> cos(Vec<float> x) { return x.cos(); }
#endif

BT_FN Vec<double> exp(Vec<double> x) { return x.exp(); }
BT_FN Vec<double> expm1_of_negative(Vec<double> x) { return x.expm1(); }
BT_FN Vec<double> tanh(Vec<double> x) { return x.tanh(); }
BT_FN Vec<double> log(Vec<double> x) { return x.log(); }
BT_FN Vec<double> sin(Vec<double> x) { return x.sin(); }
BT_FN Vec<double> cos(Vec<double> x) { return x.cos(); }
BT_FN Vec<double> exp_of_negative(Vec<double> x) { return x.exp(); }
BT_FN Vec<double> gaussian(Vec<double> x) { return (Vec<double>(-0.5) * x * x).exp(); }
BT_FN Vec<double> normal_tail(Vec<double> a, Vec<double>) {
  return Vec<double>(0.5) * (a * Vec<double>(0.7071067811865476)).erfc();
}

}  // namespace bt::math
#endif
