// at::vec for kernels: loads that widen, and stores that round. Every intrinsic here has a portable fallback.
#pragma once
#include <cstring>
#include <limits>
#include <type_traits>

#include "common/operand.h"
#include "common/vec_math.h"

#define BT_UNROLLED _Pragma("GCC unroll 32")

namespace bt::cpu::BT_ISA {

using math::lanes_at_least;
using math::Vec;

// The type that a stored type is computed in.
template <typename T>
using Acc = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <typename A>
inline constexpr int kLanes = Vec<A>::size();

template <typename A>
inline constexpr A kInfinity = std::numeric_limits<A>::infinity();

#if defined(CPU_CAPABILITY_AVX512) || defined(BT_NEON)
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
  if (dtype == kF64) {
    body(double{});
  } else {
    body(float{});
  }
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
#elif defined(BT_NEON)
BT_FN Vec<float> widen_lanes(bf16, uint16x4_t bits) { return vreinterpretq_f32_u32(vshll_n_u16(bits, 16)); }
BT_FN Vec<float> widen_lanes(f16, uint16x4_t bits) { return vcvt_f32_f16(vreinterpret_f16_u16(bits)); }

BT_FN uint16x4_t narrow_lanes(f16, Vec<float> v) { return vreinterpret_u16_f16(vcvt_f16_f32(v)); }
BT_FN uint16x4_t narrow_lanes(bf16, Vec<float> v) {
  const uint32x4_t bits = vbslq_u32(vceqq_f32(v, v), vreinterpretq_u32_f32(v), vdupq_n_u32(0x7fc00000));
  // The test gives -1 where the kept half is odd.
  return vaddhn_u32(bits, vsubq_u32(vdupq_n_u32(0x7fff), vtstq_u32(bits, vdupq_n_u32(0x10000))));
}

template <typename Half>
BT_FN Vec<float> load(const Half* p, Full = {}) {
  return widen_lanes(Half{}, vld1_u16(reinterpret_cast<const uint16_t*>(p)));
}
template <typename Half>
BT_FN void store(Half* p, Vec<float> v, Full = {}) {
  vst1_u16(reinterpret_cast<uint16_t*>(p), narrow_lanes(Half{}, v));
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
#elif defined(BT_NEON)
  int32_t word;
  std::memcpy(&word, p, sizeof word);
  return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(word))))));
#else
  float lanes[kLanes<float>];
  for (int i = 0; i < kLanes<float>; ++i) lanes[i] = p[i];
  return load(lanes);
#endif
}

// Copies fewer than 2 kMax bytes, in moves of fixed sizes. A call of memcpy would spill every vector register.
template <int kMax, int kMin>
BT_FN void copy_few(void* to, const void* from, int bytes) {
  if (bytes & kMax) std::memcpy(to, from, kMax);
  if constexpr (kMax > kMin) {
    const int done = bytes & kMax;
    copy_few<kMax / 2, kMin>(static_cast<char*>(to) + done, static_cast<const char*>(from) + done, bytes);
  }
}

// The first `count` lanes, then zeros. Nothing past them is touched.
template <typename T>
inline Vec<Acc<T>> load(const T* p, int count) {
#if defined(CPU_CAPABILITY_AVX512)
  if constexpr (sizeof(T) == 2) return widen_lanes(T{}, _mm256_maskz_loadu_epi16((1u << count) - 1, p));
  if constexpr (sizeof(T) == 4) return _mm512_maskz_loadu_ps((1u << count) - 1, p);
#elif defined(CPU_CAPABILITY_AVX2)
  if constexpr (sizeof(T) == 4) {
    return _mm256_maskload_ps(p,
                              _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7)));
  } else if constexpr (sizeof(T) == 2) {
    // Masks go by 32 bits, so an odd count's last element is added by itself.
    const __m128i whole = _mm_cmpgt_epi32(_mm_set1_epi32(count), _mm_setr_epi32(1, 3, 5, 7));
    const __m128i last = _mm_cmpeq_epi16(_mm_set1_epi16(count), _mm_setr_epi16(1, 2, 3, 4, 5, 6, 7, 8));
    const __m128i odd = last & _mm_set1_epi16(count & 1 ? __builtin_bit_cast(short, p[count - 1]) : 0);
    return widen_lanes(T{}, _mm_maskload_epi32(reinterpret_cast<const int*>(p), whole) | odd);
  }
#endif
  T lanes[kLanes<Acc<T>>] = {};
  if (count == kLanes<Acc<T>>) return load(p);
  copy_few<sizeof lanes / 2, sizeof(T)>(lanes, p, count * sizeof(T));
  return load(lanes);
}

template <typename T>
inline void store(T* p, Vec<Acc<T>> v, int count) {
#if defined(CPU_CAPABILITY_AVX512)
  if constexpr (sizeof(T) == 2) return _mm256_mask_storeu_epi16(p, (1u << count) - 1, narrow_lanes(T{}, v));
  if constexpr (sizeof(T) == 4) return _mm512_mask_storeu_ps(p, (1u << count) - 1, v);
#endif
  // AVX2's masked stores take over 40 operations on AMD's processors.
  if (count == kLanes<Acc<T>>) return store(p, v);
  T lanes[kLanes<Acc<T>>];
  store(lanes, v);
  copy_few<sizeof lanes / 2, sizeof(T)>(p, lanes, count * sizeof(T));
}

// Calls body(i, Full{}) for each whole vector of [0, n), then body(i, count) for what is left. The tail runs
// the same arithmetic, so a value never depends on in place in its row.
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
BT_FN Vec<A> max_per_lane(Vec<A> a, Vec<A> b) {
  return at::vec::clamp_min(a, b);
}

}  // namespace bt::cpu::BT_ISA
