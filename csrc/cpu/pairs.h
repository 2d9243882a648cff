#pragma once
#include "cpu/vec_math.h"

namespace bt::cpu::BT_ISA {

// Where the order of lanes does not matter, bfloat16 needs no shuffle: a word is two elements.
BT_FN void load_pairs(const bf16* p, Vec<float>& even, Vec<float>& odd) {
  const Vec<int32_t> words = Vec<int32_t>::loadu(p);
  even = at::vec::cast<float>(words << Vec<int32_t>(16));
  odd = at::vec::cast<float>(words & Vec<int32_t>(-0x10000));
}

BT_FN void store_pairs(bf16* p, Vec<float> even, Vec<float> odd) {
#if defined(CPU_CAPABILITY_AVX512)
  // Both are rounded at once: the kept halves go up where the dropped ones pass the middle, or meet it beside an odd
  // bit.
  const __m512i e = _mm512_castps_si512(even), o = _mm512_castps_si512(odd), one = _mm512_set1_epi16(1);
  const __m512i kept = _mm512_mask_blend_epi16(0xaaaaaaaa, _mm512_srli_epi32(e, 16), o);
  const __m512i dropped = _mm512_mask_blend_epi16(0xaaaaaaaa, e, _mm512_slli_epi32(o, 16));
  const __mmask32 up =
      _mm512_cmpgt_epu16_mask(_mm512_ternarylogic_epi32(dropped, kept, one, 0xf8), _mm512_set1_epi16(-0x8000));
  if (!_mm512_cmp_ps_mask(even, odd, _CMP_UNORD_Q)) [[likely]]
    return _mm512_storeu_si512(p, _mm512_mask_add_epi16(kept, up, kept, one));
#endif
  using Bits = Vec<int32_t>;
  const auto rounded = [](Vec<float> v) BT_INLINE {
    const Bits bits = at::vec::cast<int32_t>(math::select(v == v, v, Vec<float>(__builtin_nanf(""))));
    return bits + ((bits >> Bits(16)) & Bits(1)) + Bits(0x7fff);
  };
  ((rounded(odd) & Bits(-0x10000)) | ((rounded(even) >> Bits(16)) & Bits(0xffff))).store(p);
}

}  // namespace bt::cpu::BT_ISA
