// at::vec for kernels: loads that widen, stores that round, and sums across lanes. Every intrinsic here has
// a portable twin beside it.
#pragma once
#include <ATen/cpu/vec/vec.h>

#include <cstring>
#include <limits>
#include <type_traits>

#include "math/operand.h"
#include "math/scalar.h"

#define BT_INLINE __attribute__((always_inline))
#define BT_UNROLLED _Pragma("GCC unroll 32")

namespace bt::cpu::BT_ISA {

template <typename A>
using Vec = at::vec::Vectorized<A>;

// The type that a stored type is computed in.
template <typename T>
using Acc = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <typename A>
inline constexpr int kLanes = Vec<A>::size();

template <typename A>
inline constexpr A kInfinity = std::numeric_limits<A>::infinity();

#if defined(CPU_CAPABILITY_AVX512) || defined(__aarch64__)
inline constexpr int kRegisters = 32;
#elif defined(CPU_CAPABILITY_AVX2)
inline constexpr int kRegisters = 16;
#else
inline constexpr int kRegisters = 8;  // a portable vector takes two SSE registers
#endif

template <typename A>
BT_FN A value_of(const Real& real) {
  return std::is_same_v<A, double> ? A(__builtin_bit_cast(double, real.double_bits)) : A(real.value);
}

// Calls body(T{}) with the storage type of a floating dtype.
template <typename Body>
BT_FN void with_storage_type(DType dtype, Body&& body) {
  if (dtype == kF32) return body(float{});
  if (dtype == kBF16) return body(bf16{});
  if (dtype == kF16) return body(f16{});
  body(double{});
}

// The same, among the types that are computed in A.
template <typename A, typename Body>
BT_FN void with_storage_type(DType dtype, Body&& body) {
  if constexpr (std::is_same_v<A, float>) {
    if (dtype == kBF16) return body(bf16{});
    if (dtype == kF16) return body(f16{});
  }
  body(A{});
}

// And int8, which kernels read but never write.
template <typename A, typename Body>
BT_FN void with_readable_type(DType dtype, Body&& body) {
  if constexpr (std::is_same_v<A, float>) {
    if (dtype == kI8) return body(int8_t{});
  }
  with_storage_type<A>(dtype, body);
}

// Calls body(A{}) with the type that a floating dtype is computed in.
template <typename Body>
BT_FN void with_arithmetic_type(DType dtype, Body&& body) {
  dtype == kF64 ? body(double{}) : body(float{});
}

BT_FN const void* advance(const void* data, DType dtype, i64 elements) {
  return static_cast<const char*>(data) + elements * size_of(dtype);
}

BT_FN void* advance(void* data, DType dtype, i64 elements) {
  return static_cast<char*>(data) + elements * size_of(dtype);
}

// In place of a lane count: a whole vector.
struct Full {};

BT_FN Vec<float> load(const float* p, Full = {}) { return Vec<float>::loadu(p); }
BT_FN Vec<double> load(const double* p, Full = {}) { return Vec<double>::loadu(p); }
BT_FN void store(float* p, Vec<float> v, Full = {}) { v.store(p); }
BT_FN void store(double* p, Vec<double> v, Full = {}) { v.store(p); }

#if defined(CPU_CAPABILITY_AVX512)
BT_FN Vec<float> widen_lanes(bf16, __m256i bits) {
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(bits), 16));
}
BT_FN Vec<float> widen_lanes(f16, __m256i bits) { return _mm512_cvtph_ps(bits); }

BT_FN __m256i narrow_lanes(f16, Vec<float> v) { return _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }
BT_FN __m256i narrow_lanes(bf16, Vec<float> v) {
  const __m512i bits = _mm512_castps_si512(v);
  const __m512i odd = _mm512_and_si512(_mm512_srli_epi32(bits, 16), _mm512_set1_epi32(1));
  const __m512i up = _mm512_add_epi32(_mm512_add_epi32(bits, _mm512_set1_epi32(0x7fff)), odd);
  const __mmask16 ordered = _mm512_cmp_ps_mask(v, v, _CMP_ORD_Q);
  return _mm512_cvtepi32_epi16(_mm512_mask_srli_epi32(_mm512_set1_epi32(0x7fc0), ordered, up, 16));
}

template <typename Half>
BT_FN Vec<float> load(const Half* p, Full = {}) {
  return widen_lanes(Half{}, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(p)));
}
template <typename Half>
BT_FN void store(Half* p, Vec<float> v, Full = {}) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(p), narrow_lanes(Half{}, v));
}
#elif defined(CPU_CAPABILITY_AVX2)
BT_FN Vec<float> widen_lanes(bf16, __m128i bits) {
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16));
}
BT_FN Vec<float> widen_lanes(f16, __m128i bits) { return _mm256_cvtph_ps(bits); }

BT_FN __m128i narrow_lanes(f16, Vec<float> v) { return _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }
BT_FN __m128i narrow_lanes(bf16, Vec<float> v) {
  const __m256i bits = _mm256_castps_si256(v);
  const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
  const __m256i up = _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), odd);
  const __m256i ordered = _mm256_castps_si256(_mm256_cmp_ps(v, v, _CMP_ORD_Q));
  const __m256i words = _mm256_blendv_epi8(_mm256_set1_epi32(0x7fc0), _mm256_srli_epi32(up, 16), ordered);
  return _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
}

template <typename Half>
BT_FN Vec<float> load(const Half* p, Full = {}) {
  return widen_lanes(Half{}, _mm_loadu_si128(reinterpret_cast<const __m128i*>(p)));
}
template <typename Half>
BT_FN void store(Half* p, Vec<float> v, Full = {}) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(p), narrow_lanes(Half{}, v));
}
#else
template <typename Half>
inline Vec<float> load(const Half* p, Full = {}) {
  float lanes[kLanes<float>];
  for (int i = 0; i < kLanes<float>; ++i) lanes[i] = widen(p[i]);
  return load(lanes);
}
template <typename Half>
inline void store(Half* p, Vec<float> v, Full = {}) {
  float lanes[kLanes<float>];
  v.store(lanes);
  for (int i = 0; i < kLanes<float>; ++i) {
    if constexpr (std::is_same_v<Half, f16>) {
      p[i] = to_f16(lanes[i]);
    } else {
      p[i] = to_bf16(lanes[i]);
    }
  }
}
#endif

BT_FN Vec<float> load(const int8_t* p, Full = {}) {
#if defined(CPU_CAPABILITY_AVX512)
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(p))));
#elif defined(CPU_CAPABILITY_AVX2)
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(p))));
#else
  float lanes[kLanes<float>];
  for (int i = 0; i < kLanes<float>; ++i) lanes[i] = p[i];
  return load(lanes);
#endif
}

// The first `count` lanes, then zeros. Nothing past them is touched.
template <typename T>
inline Vec<Acc<T>> load(const T* p, int count) {
#if defined(CPU_CAPABILITY_AVX512)
  if constexpr (sizeof(T) == 2) return widen_lanes(T{}, _mm256_maskz_loadu_epi16((1u << count) - 1, p));
  if constexpr (sizeof(T) == 4) return _mm512_maskz_loadu_ps((1u << count) - 1, p);
#endif
  T lanes[kLanes<Acc<T>>] = {};
  std::memcpy(lanes, p, count * sizeof(T));
  return load(lanes);
}

template <typename T>
inline void store(T* p, Vec<Acc<T>> v, int count) {
#if defined(CPU_CAPABILITY_AVX512)
  if constexpr (sizeof(T) == 2) return _mm256_mask_storeu_epi16(p, (1u << count) - 1, narrow_lanes(T{}, v));
  if constexpr (sizeof(T) == 4) return _mm512_mask_storeu_ps(p, (1u << count) - 1, v);
#endif
  T lanes[kLanes<Acc<T>>];
  store(lanes, v);
  std::memcpy(p, lanes, count * sizeof(T));
}

// Calls body(i, Full{}) for each whole vector of [0, n), then body(i, count) for what is left. The tail runs
// the same arithmetic, so a value never depends on where it lies in its row.
template <typename A, typename Body>
BT_FN void for_lanes(i64 n, Body&& body) {
  i64 i = 0;
  for (; i + kLanes<A> <= n; i += kLanes<A>) body(i, Full{});
  if (i < n) body(i, int(n - i));
}

template <typename A>
BT_FN void fill(A* p, i64 n, A value) {
  for_lanes<A>(n, [&](i64 i, auto count) BT_INLINE { store(p + i, Vec<A>(value), count); });
}

// The larger of each pair of lanes. What a NaN gives differs between instruction sets.
template <typename A>
BT_FN Vec<A> larger(Vec<A> a, Vec<A> b) {
  return at::vec::clamp_min(a, b);
}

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
#endif
  return fold_lanes(v, [](A a, A b) { return a + b; });
}

template <typename A>
BT_FN A max_lanes(Vec<A> v) {
#if defined(CPU_CAPABILITY_AVX512)
  if constexpr (std::is_same_v<A, float>) return _mm512_reduce_max_ps(v);
#endif
  return fold_lanes(v, greater<A>);
}

// out[i] = sum_lanes(v[i]) for four vectors, in a third of the shuffles.
template <typename A>
BT_FN void sum_lanes4(const Vec<A>* v, A* out) {
#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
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
#endif
  for (int i = 0; i < 4; ++i) out[i] = sum_lanes(v[i]);
}

// Bit i is set where lane i of a is at least that of b.
BT_FN u32 lanes_at_least(Vec<float> a, Vec<float> b) {
#if defined(CPU_CAPABILITY_AVX512)
  return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ);
#elif defined(CPU_CAPABILITY_AVX2)
  return _mm256_movemask_ps(a >= b);
#else
  return ~u32(a.ge(b).zero_mask()) & ((1u << kLanes<float>)-1);
#endif
}

// Exchanges lanes 2i and 2i + 1.
template <typename A>
BT_FN Vec<A> swap_pairs(Vec<A> v) {
#if defined(CPU_CAPABILITY_AVX512)
  if constexpr (std::is_same_v<A, float>) return _mm512_permute_ps(v, 0xb1);
#elif defined(CPU_CAPABILITY_AVX2)
  if constexpr (std::is_same_v<A, float>) return _mm256_permute_ps(v, 0xb1);
#endif
  A lanes[kLanes<A>], swapped[kLanes<A>];
  v.store(lanes);
  for (int i = 0; i < kLanes<A>; ++i) swapped[i] = lanes[i ^ 1];
  return load(swapped);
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
      const auto zipped = at::vec::interleave2(v[i], v[i + n / 2]);
      next[2 * i] = zipped.first;
      next[2 * i + 1] = zipped.second;
    }
    BT_UNROLLED
    for (int i = 0; i < n; ++i) v[i] = next[i];
  }
}

}  // namespace bt::cpu::BT_ISA
