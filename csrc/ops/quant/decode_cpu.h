// Reading blocks on the CPU, a group of 32 codes to a register. These are compiler vectors, not at::vec, which has no
// byte shuffles or integer dot products and no 256-bit type in an AVX-512 build. On Arm a group takes two registers.
#pragma once
#include "cpu/gemm.h"
#include "cpu/lanes.h"
#include "ops/quant/quant.h"

namespace bt::cpu::BT_ISA {

#if defined(BT_X86_VECTORS) || defined(BT_NEON)
#define BT_UNROLL_GROUPS BT_UNROLLED
#else
#define BT_UNROLL_GROUPS _Pragma("GCC unroll 1")
#endif

// For the bounds of unrolled loops, where GCC takes no call.
template <QType kType>
inline constexpr int kGroupsOf = block_groups(kType);
template <QType kType>
inline constexpr int kBytesOf = block_bytes(kType);

#if defined(BT_NEON)
// Compilers take a vector that is wider than a register through memory.
struct Codes {
  uint8x16_t low, high;
};
BT_FN Codes operator|(Codes a, Codes b) { return {a.low | b.low, a.high | b.high}; }
BT_FN Codes operator^(Codes a, u8 b) { return {a.low ^ b, a.high ^ b}; }
BT_FN Codes operator-(Codes a, u8 b) { return {a.low - b, a.high - b}; }
#else
typedef u8 Codes __attribute__((vector_size(32)));
#endif
typedef u32 Words8 __attribute__((vector_size(32)));
typedef float Floats8 __attribute__((vector_size(32)));

template <typename V>
BT_FN V read(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

#if defined(BT_NEON)
template <>
BT_FN Codes read(const void* from) {
  return {vld1q_u8(static_cast<const u8*>(from)), vld1q_u8(static_cast<const u8*>(from) + 16)};
}
#endif

// Calls body(integral_constant<type>) for a GGUF type.
template <typename Body>
BT_FN void with_qtype(QType type, Body&& body) {
  with_constant<kQ6_K + 1>(type + 1, [&](auto n) { body(std::integral_constant<QType, QType(n.value - 1)>{}); });
}

// Of each byte, the bits `mask` after a shift to the right, or to the left if it is negative.
BT_FN Codes bits(Codes bytes, int shift, u8 mask) {
#if defined(BT_NEON)
  const auto half = [=](uint8x16_t v) BT_INLINE { return (shift >= 0 ? v >> u8(shift) : v << u8(-shift)) & mask; };
  return {half(bytes.low), half(bytes.high)};
#else
  return Codes(shift >= 0 ? Words8(bytes) >> shift : Words8(bytes) << -shift) & mask;
#endif
}

// The low nibbles of 16 bytes, and then the high ones.
BT_FN Codes nibbles(const u8* from) {
#if defined(BT_X86_VECTORS)
  const Words8 twice = Words8(_mm256_broadcastsi128_si256(read<__m128i>(from)));
  return Codes(twice >> Words8{0, 0, 0, 0, 4, 4, 4, 4}) & 15;
#elif defined(BT_NEON)
  const uint8x16_t bytes = vld1q_u8(from);
  return {bytes & 15, bytes >> 4};
#else
  u8 out[32];
  for (int i = 0; i < 16; ++i) {
    out[i] = from[i] & 15;
    out[i + 16] = from[i] >> 4;
  }
  return read<Codes>(out);
#endif
}

// Adds 16 to code i where bit i is set.
BT_FN Codes with_fifth_bits(Codes codes, const u8* from) {
#if defined(CPU_CAPABILITY_AVX512)
  return Codes(_mm256_mask_add_epi8(__m256i(codes), read<u32>(from), __m256i(codes), _mm256_set1_epi8(16)));
#elif defined(CPU_CAPABILITY_AVX2)
  const __m256i byte_of_bit = _mm256_setr_epi64x(0, 0x0101010101010101, 0x0202020202020202, 0x0303030303030303);
  const Codes bytes = Codes(_mm256_shuffle_epi8(_mm256_set1_epi32(read<int>(from)), byte_of_bit));
  const Codes bit = Codes(_mm256_set1_epi64x(0x8040201008040201));
  return codes | (Codes((bytes & bit) == bit) & 16);
#elif defined(BT_NEON)
  const uint8x16_t word = vreinterpretq_u8_u32(vdupq_n_u32(read<u32>(from)));
  const uint8x16_t byte_of_bit = vcombine_u8(vdup_n_u8(0), vdup_n_u8(1));
  const uint8x16_t bit = vreinterpretq_u8_u64(vdupq_n_u64(0x8040201008040201));
  return codes | Codes{vtstq_u8(vqtbl1q_u8(word, byte_of_bit), bit) & 16,
                       vtstq_u8(vqtbl1q_u8(word, byte_of_bit + 2), bit) & 16};
#else
  Words8 nibble;
  for (int i = 0; i < 8; ++i) nibble[i] = read<u32>(from) >> 4 * i & 15;
  return codes | (Codes(nibble * 0x02040810u) & 16);
#endif
}

template <QType kType>
BT_FN Codes group_codes(const u8* block, int g) {
  const u8 *low = block + codes_at(kType), *upper = block + upper_bits_at(kType);
  if constexpr (kType == kQ8_0) {
    return read<Codes>(low) ^ 0x80;
  } else if constexpr (kType == kQ6_K) {
    return bits(read<Codes>(low + g / 4 * 64 + g % 2 * 32), g % 4 / 2 * 4, 15) |
           bits(read<Codes>(upper + g / 4 * 32), g % 4 * 2 - 4, 0x30);
  } else if constexpr (kType >= kQ4_K) {
    const Codes codes = bits(read<Codes>(low + g / 2 * 32), g % 2 * 4, 15);
    return kType == kQ5_K ? codes | bits(read<Codes>(upper), g - 4, 16) : codes;
  } else {
    return code_bits(kType) == 5 ? with_fifth_bits(nibbles(low), upper) : nibbles(low);
  }
}

#if defined(BT_NEON)
// Four lanes to a vector.
BT_FN float32x4x2_t widen_bytes(int8x8_t bytes) {
  const int16x8_t shorts = vmovl_s8(bytes);
  return {{vcvtq_f32_s32(vmovl_s16(vget_low_s16(shorts))), vcvtq_f32_s32(vmovl_high_s16(shorts))}};
}
#endif

BT_FN Floats8 splat_half(const u8* from) {
#if defined(BT_X86_VECTORS)
  return _mm256_cvtph_ps(_mm_set1_epi16(read<short>(from)));
#elif defined(BT_NEON)
  return float(read<float16_t>(from)) - Floats8{};
#else
  return widen(read<f16>(from)) - Floats8{};
#endif
}

BT_FN Floats8 signed_bytes(u64 bytes) {
#if defined(BT_X86_VECTORS)
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(bytes)));
#elif defined(BT_NEON)
  return __builtin_bit_cast(Floats8, widen_bytes(vcreate_s8(bytes)));
#else
  Floats8 out;
  for (int i = 0; i < 8; ++i) out[i] = int8_t(bytes >> 8 * i);
  return out;
#endif
}

// A K block has a lane for each group, or Q6_K for each half of one. The others have their one value in all lanes.
struct BlockScales {
  Floats8 scale[2], min;
};

template <QType kType>
BT_FN BlockScales block_scales(const u8* block) {
  const Floats8 d = splat_half(block + d_at(kType));
  const u8* s = block + scales_at(kType);
  if constexpr (kType == kQ6_K) {
    return {{d * signed_bytes(read<u64>(s)), d * signed_bytes(read<u64>(s + 8))}, Floats8{}};
  } else if constexpr (kType >= kQ4_K) {
    const SixBitScales six = unpack_scales(read<u32>(s), read<u32>(s + 4), read<u32>(s + 8));
    return {{d * signed_bytes(read<u64>(six.s))}, -splat_half(block + 2) * signed_bytes(read<u64>(six.t))};
  } else {
    return {{d}, has_min(kType) ? splat_half(block + 2) : Floats8{}};
  }
}

// For kernels that stream a row.
template <QType kType>
BT_FN void prefetch_block(const u8* block) {
  BT_UNROLLED
  for (int byte = 0; byte < kBytesOf<kType>; byte += 64) __builtin_prefetch(block + kPrefetchBytes + byte);
}

template <QType kType>
BT_FN float scale_of(const BlockScales& scales, int g, int half) {
  return kType == kQ6_K ? scales.scale[g / 4][g % 4 * 2 + half] : scales.scale[0][g];
}

// Calls use(i, values) for each vector of a group.
template <QType kType, typename Use>
BT_FN void for_group_values(const u8* block, const BlockScales& scales, int g, Use&& use) {
  const Codes centred = group_codes<kType>(block, g) - u8(code_zero(kType));
#if defined(BT_NEON)
  const auto codes_from = [&](int i) BT_INLINE -> Vec<float> {
    const int8x16_t half = vreinterpretq_s8_u8(i < 16 ? centred.low : centred.high);
    return widen_bytes(i % 16 < 8 ? vget_low_s8(half) : vget_high_s8(half)).val[i / 4 % 2];
  };
#else
  alignas(32) int8_t unpacked[kGroupSize];
  std::memcpy(unpacked, &centred, kGroupSize);
  const int8_t* codes = kType == kQ8_0 ? reinterpret_cast<const int8_t*>(block + codes_at(kType)) : unpacked;
  const auto codes_from = [&](int i) BT_INLINE { return load(codes + i); };
#endif
  BT_UNROLLED
  for (int i = 0; i < kGroupSize; i += kLanes<float>) {
    const Vec<float> scale(scale_of<kType>(scales, g, i / 16));
    use(i, has_min(kType) ? math::fma(codes_from(i), scale, Vec<float>(scales.min[g])) : codes_from(i) * scale);
  }
}

// `count` values of a packed row, from `first` on. Both are whole vectors.
void dequantize_row(QType type, const u8* row, i64 first, i64 count, float* to);

// Fills a panel, to[k * pitch + i], from make_row(i, words), which gives row i of `count` along the depth.
template <typename MakeRow>
BT_FN void load_transposed(i64 count, i64 depth, float* to, i64 pitch, MakeRow&& make_row) {
  const i64 row_pitch = round_up(depth, kLanes<float>) + kLanes<float>;
  const Scratch<float> rows(kLanes<float> * row_pitch);
  for (i64 first = 0; first < count; first += kLanes<float>) {
    const i64 n = min<i64>(kLanes<float>, count - first);
    for (i64 i = 0; i < n; ++i) make_row(first + i, rows + i * row_pitch);
    read_block<float>({rows, kF32, 1, row_pitch}, depth, n, to + first, pitch);
  }
}

// What is left after a product: an int8 weight's scales, the bias, and the rounding.
struct PackedEpilogue {
  const PackedLinearParams& p;
  const void *scales, *bias;
  void* y;

  void operator()(i64 row, i64 column, i64 n, float* sums) const;
};

}  // namespace bt::cpu::BT_ISA
