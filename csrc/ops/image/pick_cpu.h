// Fills a vector from chosen places of a row. Where they lie close together, a shuffle beats a gather many times over.
#pragma once
#include "cpu/vec.h"

namespace bt::cpu::BT_ISA {

// Lane i is from[offsets[i]]. Every offset is within kVectors vectors, all of which may be read; 0 promises nothing.
template <int kVectors, typename A>
BT_FN Vec<A> pick(const A* from, const int* offsets) {
#if defined(CPU_CAPABILITY_AVX2)
  if constexpr (std::is_same_v<A, float> && kVectors > 0) {
    const __m256i order = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(offsets));
    const __m256 low = _mm256_permutevar8x32_ps(load(from), order);
    if (kVectors == 1) return low;
    return _mm256_blendv_ps(low, _mm256_permutevar8x32_ps(load(from + 8), order),
                            _mm256_castsi256_ps(_mm256_slli_epi32(order, 28)));
  } else if constexpr (std::is_same_v<A, float>) {
    return _mm256_setr_ps(from[offsets[0]], from[offsets[1]], from[offsets[2]], from[offsets[3]], from[offsets[4]],
                          from[offsets[5]], from[offsets[6]], from[offsets[7]]);
  }
#elif defined(BT_NEON)
  if constexpr (std::is_same_v<A, float> && kVectors > 0) {
    const auto* bytes = reinterpret_cast<const u8*>(from);
    const uint8x16_t order = vreinterpretq_u8_s32(vmlaq_n_s32(vdupq_n_s32(0x03020100), vld1q_s32(offsets), 0x04040404));
    if (kVectors == 1) return vreinterpretq_f32_u8(vqtbl1q_u8(vld1q_u8(bytes), order));
    return vreinterpretq_f32_u8(vqtbl2q_u8({{vld1q_u8(bytes), vld1q_u8(bytes + 16)}}, order));
  }
#endif
  A lanes[kLanes<A>];
  for (int i = 0; i < kLanes<A>; ++i) lanes[i] = from[offsets[i]];
  return load(lanes);
}

// Calls body(integral_constant<kVectors>) for offsets up to this one.
template <typename A, typename Body>
BT_FN void with_reach(i64 farthest, Body&& body) {
  if (farthest < kLanes<A>) return body(std::integral_constant<int, 1>{});
  if (farthest < 2 * kLanes<A>) return body(std::integral_constant<int, 2>{});
  body(std::integral_constant<int, 0>{});
}

}  // namespace bt::cpu::BT_ISA
