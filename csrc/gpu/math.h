// What a GPU does in one instruction, where common/scalar.h takes several.
#pragma once
#include "common/scalar.h"

namespace bt {
namespace gpu {

BT_CONST float kLog2e = 1.4426950408889634f, kLowestFloat = -3.4028234663852886e38f;

//   quick_exp2, quick_reciprocal   are right to two units in the last place, and flush subnormals
//   max_number                     ignores NaN
//   bit_width                      is C++20's, for a positive number
//   permute_bytes                  takes four of eight bytes, as the four hexadecimal digits of `order` say
//   round_pair                     gives two halves, the first in the low bits
#if defined(__CUDACC__)
BT_FN float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
BT_FN float quick_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
BT_FN float max_number(float a, float b) { return fmaxf(a, b); }
BT_FN int bit_width(u32 x) { return 32 - __clz(x); }
BT_FN u32 permute_bytes(u32 low, u32 high, u32 order) { return __byte_perm(low, high, order); }
BT_FN u32 round_pair(f16, float low, float high) {
  const __half2 pair = __floats2half2_rn(low, high);
  return reinterpret_cast<const u32&>(pair);
}
BT_FN u32 round_pair(bf16, float low, float high) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return reinterpret_cast<const u32&>(pair);
}
#else
#if defined(__METAL_VERSION__)
BT_FN float quick_exp2(float x) { return metal::precise::exp2(x); }
BT_FN int bit_width(u32 x) { return 32 - int(metal::clz(x)); }
#else
BT_FN float quick_exp2(float x) { return x < -126.0f ? 0.0f : ::exp2f(x); }
BT_FN int bit_width(u32 x) { return 32 - __builtin_clz(x); }
#endif
BT_FN float quick_reciprocal(float x) { return 1.0f / x; }
BT_FN float max_number(float a, float b) { return a != a || a < b ? b : a; }
BT_FN u32 byte_of(u32 low, u32 high, u32 i) { return (i & 4 ? high : low) >> (i & 3) * 8 & 255u; }
BT_FN u32 permute_bytes(u32 low, u32 high, u32 order) {
  return byte_of(low, high, order) | byte_of(low, high, order >> 4) << 8 | byte_of(low, high, order >> 8) << 16 |
         byte_of(low, high, order >> 12) << 24;
}
BT_FN u32 round_pair(f16, float low, float high) { return u32(to_f16(low)) | u32(to_f16(high)) << 16; }
BT_FN u32 round_pair(bf16, float low, float high) { return u32(to_bf16(low)) | u32(to_bf16(high)) << 16; }
#endif

// For x <= 0, as in a softmax. Rounding the exponent costs |x| units in the last place, of a result below exp(-|x|).
BT_FN float quick_exp(float x) { return quick_exp2(x * kLog2e); }

}  // namespace gpu
}  // namespace bt
