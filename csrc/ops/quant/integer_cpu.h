// Integer dot products of unsigned codes with signed activations, four bytes to a 32-bit lane.
#pragma once
#include "ops/quant/decode_cpu.h"

namespace bt::cpu::BT_ISA {

typedef int Ints8 __attribute__((vector_size(32)));
typedef int Ints __attribute__((vector_size(4 * kLanes<float>)));
typedef float Floats __attribute__((vector_size(4 * kLanes<float>)));

// A group of either operand. The GEMM driver moves these as eleven floats.
struct Group {
  u8 codes[kGroupSize];
  float scale;
  union {
    float sum;     // of x, for weights that have a min
    int start[2];  // of x, for the others: minus their zero times the sum of its codes, by halves for Q6_K
    float min;     // of a weight
    float upper;   // of a Q6_K weight: the second half's scale
  };
};
inline constexpr int kWords = sizeof(Group) / 4, kScaleWord = 8, kExtraWord = 9;

#if defined(CPU_CAPABILITY_AVX512)
// const Tensor& assembly, so that the rest of the AVX-512 build does not require the extension.
template <typename I>
BT_FN I dot_bytes(I sums, I codes, I x) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(x));
  return sums;
}
#elif defined(BT_NEON)
// Of signed bytes; those of x are never -128.
template <bool kExtended>
BT_FN Ints dot_bytes(Ints sums, Ints codes, Ints x) {
  const int8x16_t a = int8x16_t(codes), b = int8x16_t(x);
  if constexpr (kExtended) {
#if defined(__ARM_FEATURE_DOTPROD)
    return Ints(vdotq_s32(int32x4_t(sums), a, b));
#else
    // const Tensor& assembly, so that the rest of the build does not require the extension.
    asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(b));
    return sums;
#endif
  }
  return Ints(vpadalq_s16(int32x4_t(sums), vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b))));
}
#endif

// AVX2 adds two products in 16 bits, which 8-bit codes would overflow, and NEON has only signed products. Both multiply
// such codes' signed values instead, so their zero needs no correction.
template <QType kType>
inline constexpr int kZeroToCorrect =
#if defined(CPU_CAPABILITY_AVX2) || defined(BT_NEON)
    kType == kQ8_0 ? 0 :
#endif
                   code_zero(kType);

// Adds to each sums[n] the products of kSteps pairs of vectors, which step(i, n) gives as (codes, x).
// kExtended, here and in the kernels, lets Arm use its dot-product extension.
template <QType kType, bool kExtended, int kSteps, typename I, int kCount, typename Step>
BT_FN void add_products(I (&sums)[kCount], Step&& step) {
  [[maybe_unused]] I runs[kCount];
  BT_UNROLL_GROUPS
  for (int i = 0; i < kSteps; ++i) {
    BT_UNROLL_GROUPS
    for (int n = 0; n < kCount; ++n) {
      const auto [codes, x] = step(i, n);
#if defined(CPU_CAPABILITY_AVX512)
      sums[n] = dot_bytes(sums[n], codes, x);
#elif defined(CPU_CAPABILITY_AVX2)
      // As many steps as 16 bits hold are added before they are widened.
      constexpr int kRun = min(kSteps, code_bits(kType) <= 5 ? 4 : kType == kQ6_K ? 2 : 1);
      const __m256i w = __m256i(kType == kQ8_0 ? codes ^ int(0x80808080) : codes);
      const __m256i pairs = kType == kQ8_0 ? _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(__m256i(x), w))
                                           : _mm256_maddubs_epi16(w, __m256i(x));
      runs[n] = I(i % kRun ? _mm256_add_epi16(__m256i(runs[n]), pairs) : pairs);
      if ((i + 1) % kRun == 0) sums[n] += I(_mm256_madd_epi16(__m256i(runs[n]), _mm256_set1_epi16(1)));
#elif defined(BT_NEON)
      sums[n] = dot_bytes<kExtended>(sums[n], kType == kQ8_0 ? codes ^ int(0x80808080) : codes, x);
#else
      for (int byte = 0; byte < 4; ++byte) sums[n] += (codes >> 8 * byte & 255) * (x << (24 - 8 * byte) >> 24);
#endif
    }
  }
}

template <typename F>
BT_FN F multiply_add(F a, F b, F c) {
#if defined(CPU_CAPABILITY_AVX512)
  if constexpr (sizeof(F) == 64) return _mm512_fmadd_ps(a, b, c);
#endif
#if defined(BT_X86_VECTORS)
  if constexpr (sizeof(F) == 32) return _mm256_fmadd_ps(a, b, c);
#elif defined(BT_NEON)
  if constexpr (sizeof(F) == 16) return vfmaq_f32(c, a, b);
#endif
  return a * b + c;
}

// Lane `low` four times, and then lane `high`.
BT_FN Floats8 spread(Floats8 v, int low, int high) {
#if defined(BT_X86_VECTORS)
  return _mm256_permutevar8x32_ps(v, _mm256_setr_epi32(low, low, low, low, high, high, high, high));
#else
  return Floats8{v[low], v[low], v[low], v[low], v[high], v[high], v[high], v[high]};
#endif
}

}  // namespace bt::cpu::BT_ISA
