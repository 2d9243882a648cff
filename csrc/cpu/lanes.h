// Sums and shuffles across the lanes of vectors. Every intrinsic here has a portable fallback.
#pragma once
#include "cpu/vec.h"

namespace bt::cpu::BT_ISA {

template <typename A, typename Combine>
BT_FN A fold_lanes(Vec<A> v, Combine combine) {
  A lanes[kLanes<A>];
  v.store(lanes);
  BT_UNROLLED
  for (int width = kLanes<A> / 2; width > 0; width /= 2) {
    BT_UNROLLED
    for (int i = 0; i < width; ++i) lanes[i] = combine(lanes[i], lanes[i + width]);
  }
  return lanes[0];
}

template <typename A>
BT_FN A sum_lanes(Vec<A> v) {
#if defined(CPU_CAPABILITY_AVX512)
  if constexpr (std::is_same_v<A, float>) return _mm512_reduce_add_ps(v);
#elif defined(BT_NEON)
  if constexpr (std::is_same_v<A, float>) return vaddvq_f32(v);
#endif
  return fold_lanes(v, [](A a, A b) { return a + b; });
}

template <typename A>
BT_FN A max_lanes(Vec<A> v) {
#if defined(CPU_CAPABILITY_AVX512)
  if constexpr (std::is_same_v<A, float>) return _mm512_reduce_max_ps(v);
#elif defined(BT_NEON)
  if constexpr (std::is_same_v<A, float>) return vmaxvq_f32(v);
#endif
  return fold_lanes(v, max<A>);
}

// out[i] = sum_lanes(v[i]) for four vectors, in a third of the shuffles.
template <typename A>
BT_FN void sum_lanes4(const Vec<A>* v, A* out) {
#if defined(BT_X86_VECTORS)
  if constexpr (std::is_same_v<A, float>) {
#if defined(CPU_CAPABILITY_AVX512)
    const __m512 ab = _mm512_unpacklo_ps(v[0], v[1]) + _mm512_unpackhi_ps(v[0], v[1]);
    const __m512 cd = _mm512_unpacklo_ps(v[2], v[3]) + _mm512_unpackhi_ps(v[2], v[3]);
    const __m512 all = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xee);
    const __m256 half = _mm512_castps512_ps256(all) + _mm512_extractf32x8_ps(all, 1);
#else
    const __m256 ab = _mm256_unpacklo_ps(v[0], v[1]) + _mm256_unpackhi_ps(v[0], v[1]);
    const __m256 cd = _mm256_unpacklo_ps(v[2], v[3]) + _mm256_unpackhi_ps(v[2], v[3]);
    const __m256 half = _mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xee);
#endif
    return _mm_storeu_ps(out, _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1));
  }
#elif defined(BT_NEON)
  if constexpr (std::is_same_v<A, float>)
    return vst1q_f32(out, vpaddq_f32(vpaddq_f32(v[0], v[1]), vpaddq_f32(v[2], v[3])));
#endif
  for (int i = 0; i < 4; ++i) out[i] = sum_lanes(v[i]);
}

// Exchanges lanes 2i and 2i + 1.
template <typename A>
BT_FN Vec<A> swap_pairs(Vec<A> v) {
#if defined(CPU_CAPABILITY_AVX512)
  if constexpr (std::is_same_v<A, float>) return _mm512_permute_ps(v, 0xb1);
#elif defined(CPU_CAPABILITY_AVX2)
  if constexpr (std::is_same_v<A, float>) return _mm256_permute_ps(v, 0xb1);
#elif defined(BT_NEON)
  if constexpr (std::is_same_v<A, float>) return vrev64q_f32(v);
#endif
  A lanes[kLanes<A>], swapped[kLanes<A>];
  v.store(lanes);
  for (int i = 0; i < kLanes<A>; ++i) swapped[i] = lanes[i ^ 1];
  return load(swapped);
}

// Lanes of a and b in turns, as two vectors.
template <typename A>
BT_FN std::pair<Vec<A>, Vec<A>> zip(Vec<A> a, Vec<A> b) {
#if defined(BT_NEON)
  if constexpr (std::is_same_v<A, float>) return {vzip1q_f32(a, b), vzip2q_f32(a, b)};
#endif
  return at::vec::interleave2(a, b);
}

// The even lanes of two vectors, and the odd ones.
template <typename A>
BT_FN std::pair<Vec<A>, Vec<A>> unzip(Vec<A> low, Vec<A> high) {
#if defined(BT_NEON)
  if constexpr (std::is_same_v<A, float>) return {vuzp1q_f32(low, high), vuzp2q_f32(low, high)};
#endif
  return at::vec::deinterleave2(low, high);
}

// Transposes a square of kLanes vectors. It only moves bits.
template <typename A>
BT_FN void transpose(Vec<A>* v) {
  constexpr int n = kLanes<A>;
#if defined(CPU_CAPABILITY_AVX2)
  if constexpr (std::is_same_v<A, float>) {
    __m256 pairs[8], quads[8];
    BT_UNROLLED
    for (int i = 0; i < 8; i += 2) {
      pairs[i] = _mm256_unpacklo_ps(v[i], v[i + 1]);
      pairs[i + 1] = _mm256_unpackhi_ps(v[i], v[i + 1]);
    }
    BT_UNROLLED
    for (int i = 0; i < 4; ++i) {
      const int from = i / 2 * 4 + i % 2;
      quads[2 * i] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0x44);
      quads[2 * i + 1] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0xee);
    }
    BT_UNROLLED
    for (int i = 0; i < 4; ++i) {
      v[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
      v[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
    }
    return;
  }
#endif
  // log2(n) perfect shuffles.
  BT_UNROLLED
  for (int round = 1; round < n; round *= 2) {
    Vec<A> next[n];
    BT_UNROLLED
    for (int i = 0; i < n / 2; ++i) {
      const auto zipped = zip(v[i], v[i + n / 2]);
      next[2 * i] = zipped.first;
      next[2 * i + 1] = zipped.second;
    }
    BT_UNROLLED
    for (int i = 0; i < n; ++i) v[i] = next[i];
  }
}

}  // namespace bt::cpu::BT_ISA
