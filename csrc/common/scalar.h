// The primitives that functors are written in, for one float. common/vec_math.h has the same for a vector.
#pragma once
#include "common/portable.h"

#if defined(__CUDACC__)
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#elif !defined(__METAL_VERSION__)
#include <cmath>
#endif

namespace bt {
namespace math {

#if defined(__METAL_VERSION__)
BT_FN u32 bits_of(float x) { return as_type<u32>(x); }
BT_FN float from_bits(u32 bits) { return as_type<float>(bits); }
BT_FN float exp(float x) { return metal::precise::exp(x); }
BT_FN float log(float x) { return metal::precise::log(x); }
BT_FN float sqrt(float x) { return metal::precise::sqrt(x); }
BT_FN float rsqrt(float x) { return metal::precise::rsqrt(x); }
// Metal's tanh overflows to NaN; in float32 it is already 1 at 10.
BT_FN float tanh(float x) { return metal::precise::tanh(x > 10.0f ? 10.0f : x < -10.0f ? -10.0f : x); }
BT_FN float sin(float x) { return metal::precise::sin(x); }
BT_FN float cos(float x) { return metal::precise::cos(x); }
BT_FN float round_to_even(float x) { return metal::rint(x); }
BT_FN float fma(float a, float b, float c) { return metal::fma(a, b, c); }
#elif defined(__CUDACC__)
BT_FN u32 bits_of(float x) { return __float_as_uint(x); }
BT_FN float from_bits(u32 bits) { return __uint_as_float(bits); }
BT_FN float exp(float x) { return expf(x); }
BT_FN float log(float x) { return logf(x); }
BT_FN float sqrt(float x) { return sqrtf(x); }
BT_FN float rsqrt(float x) { return rsqrtf(x); }
BT_FN float tanh(float x) { return tanhf(x); }
BT_FN float sin(float x) { return sinf(x); }
BT_FN float cos(float x) { return cosf(x); }
BT_FN float round_to_even(float x) { return rintf(x); }
BT_FN float fma(float a, float b, float c) { return fmaf(a, b, c); }
#else
BT_FN u32 bits_of(float x) { return __builtin_bit_cast(u32, x); }
BT_FN float from_bits(u32 bits) { return __builtin_bit_cast(float, bits); }
BT_FN float exp(float x) { return ::expf(x); }
BT_FN float log(float x) { return ::logf(x); }
BT_FN float sqrt(float x) { return ::sqrtf(x); }
BT_FN float rsqrt(float x) { return 1.0f / ::sqrtf(x); }
BT_FN float tanh(float x) { return ::tanhf(x); }
BT_FN float sin(float x) { return ::sinf(x); }
BT_FN float cos(float x) { return ::cosf(x); }
BT_FN float round_to_even(float x) { return ::rintf(x); }
BT_FN float fma(float a, float b, float c) { return float(double(a) * b + c); }
#endif

// A product that is rounded before any sum that it enters, where a result must have the same bits everywhere.
#if defined(__CUDACC__)
BT_FN float rounded_product(float a, float b) { return __fmul_rn(a, b); }
#else
BT_FN float rounded_product(float a, float b) { return a * b; }
#endif

BT_FN float infinity() { return from_bits(0x7f800000u); }
BT_FN float abs(float x) { return from_bits(bits_of(x) & 0x7fffffffu); }
BT_FN float select(bool condition, float yes, float no) { return condition ? yes : no; }
// NaN stays NaN.
BT_FN float clamp(float x, float low, float high) { return x < low ? low : x > high ? high : x; }
BT_FN float at_least(float x, float low) { return x < low ? low : x; }
BT_FN float at_most(float x, float high) { return x > high ? high : x; }
BT_FN float exp_of_negative(float x) { return math::exp(x); }
BT_FN float gaussian(float x) { return math::exp(-0.5f * x * x); }

// exp(x) - 1 for x <= 0. Metal has none. Near zero, where the difference cancels, this is Taylor's series.
BT_FN float expm1_of_negative(float x) {
  float p = fma(1.0f / 5040, x, 1.0f / 720);
  p = fma(fma(fma(fma(p, x, 1.0f / 120), x, 1.0f / 24), x, 1.0f / 6), x, 0.5f);
  return x > -0.35f ? fma(p * x, x, x) : exp(x) - 1.0f;
}

}  // namespace math

// Conversions between storage and arithmetic. Narrowing rounds to nearest even.

BT_FN float widen(float x) { return x; }
BT_FN float widen(bf16 x) { return math::from_bits(u32(x) << 16); }

#if defined(__CUDACC__)
BT_FN bf16 to_bf16(float x) { return bf16(__bfloat16_as_ushort(__float2bfloat16_rn(x))); }
#else
BT_FN bf16 to_bf16(float x) {
  const u32 bits = math::bits_of(x);
  return bf16(x != x ? 0x7fc0u : (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16);
}
#endif

#if defined(__METAL_VERSION__)
BT_FN float widen(f16 x) { return float(as_type<half>(u16(x))); }
BT_FN f16 to_f16(float x) { return f16(as_type<u16>(half(x))); }
#elif defined(__CUDACC__)
BT_FN float widen(f16 x) { return __half2float(__ushort_as_half(u16(x))); }
BT_FN f16 to_f16(float x) { return f16(__half_as_ushort(__float2half_rn(x))); }
#else
BT_FN float widen(f16 x) {
  const u32 sign = (u32(x) & 0x8000u) << 16, rest = u32(x) & 0x7fffu;
  const u32 subnormal = math::bits_of(float(int(rest)) * 0x1p-24f);
  const u32 rebiased = (rest << 13) + ((rest >= 0x7c00u ? 224u : 112u) << 23);
  return math::from_bits(sign | (rest < 0x400u ? subnormal : rebiased));
}

BT_FN f16 to_f16(float x) {
  const u32 sign = (math::bits_of(x) >> 16) & 0x8000u, rest = math::bits_of(x) & 0x7fffffffu;
  // Adding 0.5 leaves a subnormal's ten bits, rounded, at the bottom of the mantissa.
  const u32 subnormal = math::bits_of(math::from_bits(rest) + 0.5f) - 0x3f000000u;
  const u32 normal = (rest - (112u << 23) + 0xfffu + ((rest >> 13) & 1u)) >> 13;
  const u32 finite = rest < (113u << 23) ? subnormal : min(normal, 0x7c00u);
  return f16(sign | (rest > 0x7f800000u ? 0x7e00u : finite));
}
#endif

}  // namespace bt
