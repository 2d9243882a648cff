#pragma once
#include "cpu/lanes.h"

namespace bt::cpu::BT_ISA {

// Loads and stores two vectors at once, for code to which the order of the lanes does not matter.
BT_FN void load_pairs(const float* p, Vec<float>& first, Vec<float>& second) {
  first = load(p);
  second = load(p + kLanes<float>);
}
BT_FN void store_pairs(float* p, Vec<float> first, Vec<float> second) {
  store(p, first);
  store(p + kLanes<float>, second);
}

// For bfloat16 they are the even and the odd elements, which are the low and the high halves of 32-bit words. That
// needs no shuffle.
BT_FN void load_pairs(const bf16* p, Vec<float>& even, Vec<float>& odd) {
  const Vec<int32_t> words = Vec<int32_t>::loadu(p);
  even = at::vec::cast<float>(words << Vec<int32_t>(16));
  odd = at::vec::cast<float>(words & Vec<int32_t>(-0x10000));
}

#if defined(CPU_CAPABILITY_AVX2)
BT_FN bool are_numbers(Vec<float> a, Vec<float> b) { return !_mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_UNORD_Q)); }
BT_FN void store_words(bf16* p, __m256i words) { _mm256_storeu_si256(reinterpret_cast<__m256i*>(p), words); }

// Rounds sixteen floats to bfloat16, to nearest even. `kept` is their upper halves, and goes up by one where the lower
// half is above 0x8000, or equal to it and `kept` is odd.
BT_FN __m256i rounded_halves(__m256i kept, __m256i dropped) {
  const __m256i from_middle = (dropped | (kept & _mm256_set1_epi16(1))) ^ _mm256_set1_epi16(-0x8000);
  return _mm256_sub_epi16(kept, _mm256_cmpgt_epi16(from_middle, _mm256_setzero_si256()));
}
#endif

// Two vectors, one after the other.
template <typename T>
BT_FN void store_both(T* p, Vec<Acc<T>> low, Vec<Acc<T>> high) {
#if defined(CPU_CAPABILITY_AVX2)
  if constexpr (std::is_same_v<T, bf16>) {
    if (are_numbers(low, high)) [[likely]] {
      const __m256i parted = _mm256_broadcastsi128_si256(_mm_set_epi64x(0x0f0e0b0a07060302, 0x0d0c090805040100));
      const __m256i a = _mm256_shuffle_epi8(_mm256_castps_si256(low), parted);
      const __m256i b = _mm256_shuffle_epi8(_mm256_castps_si256(high), parted);
      const __m256i words = rounded_halves(_mm256_unpackhi_epi64(a, b), _mm256_unpacklo_epi64(a, b));
      return store_words(p, _mm256_permute4x64_epi64(words, 0xd8));
    }
  }
#endif
  store(p, low);
  store(p + kLanes<Acc<T>>, high);
}

BT_FN void store_pairs(bf16* p, Vec<float> even, Vec<float> odd) {
#if defined(CPU_CAPABILITY_AVX512)
  // As in rounded_halves.
  const __m512i e = _mm512_castps_si512(even), o = _mm512_castps_si512(odd), one = _mm512_set1_epi16(1);
  const __m512i kept = _mm512_mask_blend_epi16(0xaaaaaaaa, _mm512_srli_epi32(e, 16), o);
  const __m512i dropped = _mm512_mask_blend_epi16(0xaaaaaaaa, e, _mm512_slli_epi32(o, 16));
  const __mmask32 up =
      _mm512_cmpgt_epu16_mask(_mm512_ternarylogic_epi32(dropped, kept, one, 0xf8), _mm512_set1_epi16(-0x8000));
  if (!_mm512_cmp_ps_mask(even, odd, _CMP_UNORD_Q)) [[likely]]
    return _mm512_storeu_si512(p, _mm512_mask_add_epi16(kept, up, kept, one));
#elif defined(CPU_CAPABILITY_AVX2)
  const __m256i e = _mm256_castps_si256(even), o = _mm256_castps_si256(odd);
  if (are_numbers(even, odd)) [[likely]] {
    return store_words(p, rounded_halves(_mm256_blend_epi16(_mm256_srli_epi32(e, 16), o, 0xaa),
                                         _mm256_blend_epi16(e, _mm256_slli_epi32(o, 16), 0xaa)));
  }
#elif defined(BT_NEON)
  const uint16x4x2_t both = {{narrow_lanes(bf16{}, even), narrow_lanes(bf16{}, odd)}};
  vst2_u16(reinterpret_cast<uint16_t*>(p), both);  // a macro in clang
  return;
#endif
  using Bits = Vec<int32_t>;
  const auto rounded = [](Vec<float> v) BT_INLINE {
    const Bits bits = at::vec::cast<int32_t>(math::select(v == v, v, Vec<float>(__builtin_nanf(""))));
    return bits + ((bits >> Bits(16)) & Bits(1)) + Bits(0x7fff);
  };
  ((rounded(odd) & Bits(-0x10000)) | ((rounded(even) >> Bits(16)) & Bits(0xffff))).store(p);
}

}  // namespace bt::cpu::BT_ISA
