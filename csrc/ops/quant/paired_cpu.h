// One row against a K format on AVX-512, two groups to a register. At one group to a register, decoding takes as long
// as memory does, and the two overlap badly. Other processors run integer_dots.
#pragma once
#include "ops/quant/integer_cpu.h"

#if defined(CPU_CAPABILITY_AVX512)
namespace bt::cpu::BT_ISA {

// The groups that the low nibbles (even `pair`) or the high nibbles of 64 bytes hold, by the half of the register.
constexpr int paired_group(QType type, int pair, int half) {
  return type == kQ6_K ? 2 * pair + half : pair / 2 * 4 + pair % 2 + 2 * half;
}

// 256 values of x, in that order.
template <QType kType>
struct PairedBlock {
  explicit PairedBlock(const Group* groups) {
    for (int pair = 0; pair < 4; ++pair) {
      const Group &low = groups[paired_group(kType, pair, 0)], &high = groups[paired_group(kType, pair, 1)];
      codes[pair] =
          Ints(_mm512_inserti64x4(_mm512_castsi256_si512(read<__m256i>(low.codes)), read<__m256i>(high.codes), 1));
      if (kType == kQ6_K)
        start[pair] = Ints{low.start[0], 0, 0, 0, low.start[1], 0, 0, 0, high.start[0], 0, 0, 0, high.start[1]};
    }
    for (int i = 0; i < 16; ++i)
      factors[i] = kType == kQ6_K ? groups[i / 2].scale : i < 8 ? groups[i].scale : -groups[i - 8].sum;
  }

  Ints codes[4];
  Floats factors;  // for a block's sixteen s, or for its eight s and eight t
  Ints start[kType == kQ6_K ? 4 : 1];
};

template <QType kType>
BT_FN Floats block_factors(const u8* block) {
  const u8* s = block + scales_at(kType);
  if constexpr (kType == kQ6_K) {
    return Floats(__m512(load(reinterpret_cast<const int8_t*>(s)))) *
           _mm512_cvtph_ps(_mm256_set1_epi16(read<short>(block + d_at(kType))));
  } else {
    const SixBitScales six = unpack_scales(read<u32>(s), read<u32>(s + 4), read<u32>(s + 8));
    const __m512 st = _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_set_epi64x(read<i64>(six.t), read<i64>(six.s))));
    const __m256i d_then_m =
        _mm256_setr_epi64x(0x0100010001000100, 0x0100010001000100, 0x0302030203020302, 0x0302030203020302);
    return st * _mm512_cvtph_ps(_mm256_shuffle_epi8(_mm256_set1_epi32(read<int>(block)), d_then_m));
  }
}

// `low` in the lower half of a register, and `high` in the upper.
BT_FN __m512i by_half(int low, int high) {
  return _mm512_setr_epi32(low, low, low, low, low, low, low, low, high, high, high, high, high, high, high, high);
}

template <QType kType>
BT_FN Ints paired_codes(const u8* block, int pair) {
  const __m512i bytes = read<__m512i>(block + codes_at(kType) + pair / 2 * 64);
  const __m512i low = (pair % 2 ? _mm512_srli_epi32(bytes, 4) : bytes) & _mm512_set1_epi8(15);
  if constexpr (kType == kQ4_K) return Ints(low);
  // Rotate each group's upper bits to bit 4.
  const __m512i upper =
      _mm512_broadcast_i64x4(read<__m256i>(block + upper_bits_at(kType) + (kType == kQ6_K ? pair / 2 * 32 : 0)));
  const auto turn = [pair](int half) {
    return (4 - (kType == kQ6_K ? paired_group(kType, pair, half) % 4 * 2 : paired_group(kType, pair, half))) & 31;
  };
  return Ints(low |
              (_mm512_rolv_epi32(upper, by_half(turn(0), turn(1))) & _mm512_set1_epi8(kType == kQ6_K ? 0x30 : 0x10)));
}

template <QType kType>
void paired_dots(const PairedBlock<kType>* x, const u8* weight, const Packed& w, i64 n, float* out) {
  for_four_streams(weight, w.stride, n, [&](const u8* const* rows, i64 column, i64 spacing) {
    Floats sums[4] = {};
    for (i64 b = 0; b < w.columns / block_values(kType); ++b) {
      BT_UNROLLED
      for (int j = 0; j < 4; ++j) {
        const u8* block = rows[j] + b * kBytesOf<kType>;
        prefetch_block<kType>(block);
        const Floats factors = block_factors<kType>(block) * x[b].factors;
        Floats total = has_min(kType) ? Floats(_mm512_maskz_mov_ps(0xff00, factors)) : Floats{};
        BT_UNROLLED
        for (int pair = 0; pair < 4; ++pair) {
          const Ints dot =
              dot_bytes(kType == kQ6_K ? x[b].start[pair] : Ints{}, paired_codes<kType>(block, pair), x[b].codes[pair]);
          const __m512i lanes = kType == kQ6_K
                                    ? __m512i(Ints{0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3} + 4 * pair)
                                    : by_half(paired_group(kType, pair, 0), paired_group(kType, pair, 1));
          total =
              multiply_add(__builtin_convertvector(dot, Floats), Floats(_mm512_permutexvar_ps(lanes, factors)), total);
        }
        sums[j] += total;
      }
    }
    const Vec<float> vectors[4] = {__m512(sums[0]), __m512(sums[1]), __m512(sums[2]), __m512(sums[3])};
    float totals[4];
    sum_lanes4(vectors, totals);
    for (int j = 0; j < 4; ++j) out[column + j * spacing] = totals[j];
  });
}

}  // namespace bt::cpu::BT_ISA
#endif
