// Vectors of 32-bit words, and all that the packed products ask of an instruction set. These are compiler vectors, not
// at::vec, which has no byte shuffles or integer dot products.
#pragma once
#include <utility>

#include "cpu/kernel.h"
#include "cpu/vec.h"

namespace bt::cpu::BT_ISA {

inline constexpr int kWidth = kLanes<float>;
typedef u32 Words __attribute__((vector_size(4 * kWidth)));
typedef int Ints __attribute__((vector_size(4 * kWidth)));
typedef float Floats __attribute__((vector_size(4 * kWidth)));
typedef short Shorts __attribute__((vector_size(4 * kWidth)));
typedef u8 Bytes __attribute__((vector_size(4 * kWidth)));

#define BT_NOT_UNROLLED _Pragma("GCC unroll 1")

// An intrinsic that AVX2 and AVX-512 share, for whole registers.
#if defined(CPU_CAPABILITY_AVX512)
#define BT_X86(name) _mm512_##name
typedef __m512i Register;
#elif defined(CPU_CAPABILITY_AVX2)
#define BT_X86(name) _mm256_##name
typedef __m256i Register;
#endif

template <typename V>
BT_FN V read(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <typename V>
BT_FN void write(void* to, V v) {
  std::memcpy(to, &v, sizeof v);
}

// Calls body(integral_constant<i>) for i from 0 to kCount - 1.
template <int kCount, typename Body>
BT_FN void unrolled(Body&& body) {
  [&]<int... kIs>(std::integer_sequence<int, kIs...>)
      BT_INLINE { (body(std::integral_constant<int, kIs>{}), ...); }(std::make_integer_sequence<int, kCount>{});
}

// The vector whose lane i is word(i).
template <typename Word>
BT_FN Words words_from(Word&& word) {
  return [&]<int... kIs>(std::integer_sequence<int, kIs...>)
             BT_INLINE { return Words{u32(word(kIs))...}; }(std::make_integer_sequence<int, kWidth>{});
}

// Stops the compiler from reading a value anew for each use, and from regrouping a sum until it runs out of registers.
template <typename V>
BT_FN void keep_in_register([[maybe_unused]] V& v) {
#if defined(BT_X86_VECTORS)
  asm("" : "+v"(v));
#endif
}

BT_FN Floats splat(float value) { return value - Floats{}; }
BT_FN Floats to_floats(Ints v) { return __builtin_convertvector(v, Floats); }

BT_FN Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(BT_X86_VECTORS)
  return BT_X86(fmadd_ps)(a, b, c);
#elif defined(BT_NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

BT_FN float read_half(const u8* from) {
#if defined(BT_X86_VECTORS)
  return _mm_cvtss_f32(_mm_cvtph_ps(_mm_set1_epi16(read<short>(from))));
#elif defined(BT_NEON)
  return read<float16_t>(from);
#else
  return widen(read<f16>(from));
#endif
}

// Of words below 2^16.
BT_FN Floats halves_to_floats(Words v) {
#if defined(CPU_CAPABILITY_AVX512)
  return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(Register(v)));
#elif defined(CPU_CAPABILITY_AVX2)
  return _mm256_cvtph_ps(
      _mm_packus_epi32(_mm256_castsi256_si128(Register(v)), _mm256_extracti128_si256(Register(v), 1)));
#elif defined(BT_NEON)
  return vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(v)));
#else
  Floats out;
  for (int i = 0; i < kWidth; ++i) out[i] = widen(f16(u16(v[i])));
  return out;
#endif
}

// Each byte of `indices`, from 0 to 15, picks one of the 16 at `table`.
BT_FN Words look_up_bytes(const u32* table, Words indices) {
#if defined(BT_X86_VECTORS)
  const Words repeated = words_from([&](int i) BT_INLINE { return table[i % 4]; });
  return Words(BT_X86(shuffle_epi8)(Register(repeated), Register(indices)));
#elif defined(BT_NEON)
  return Words(vqtbl1q_u8(read<uint8x16_t>(table), uint8x16_t(indices)));
#else
  Bytes out = Bytes(indices);
  for (int i = 0; i < 4 * kWidth; ++i) out[i] = reinterpret_cast<const u8*>(table)[out[i]];
  return Words(out);
#endif
}

// Byte kByte of each word. The middle ones take one shuffle instead of a shift and a mask.
template <int kByte>
BT_FN Ints byte_of_words(Words v) {
  if constexpr (kByte == 1 || kByte == 2) {
    [[maybe_unused]] const Words order = words_from([](int i) BT_INLINE { return 0x80808000u + i % 4 * 4 + kByte; });
#if defined(BT_X86_VECTORS)
    return Ints(BT_X86(shuffle_epi8)(Register(v), Register(order)));
#elif defined(BT_NEON)
    return Ints(vqtbl1q_u8(uint8x16_t(v), uint8x16_t(order)));
#endif
  }
  return Ints(v >> 8 * kByte & 255u);
}

// A row of a matrix for each lane.
struct LaneRows {
  const u8* row[kWidth];
};

// Lanes past `count` repeat the last row.
BT_FN LaneRows lane_rows(const u8* first, i64 stride, i64 count) {
  LaneRows rows;
  for (int i = 0; i < kWidth; ++i) rows.row[i] = first + min<i64>(i, count - 1) * stride;
  return rows;
}

// The word at byte `at` of each row.
BT_FN Words gather_words(const LaneRows& rows, i64 at) {
  const auto word = [&](int lane) BT_INLINE { return read<int>(rows.row[lane] + at); };
#if defined(CPU_CAPABILITY_AVX512)
  // By quarters, whose masks are few enough to stay in registers.
  Register all = {};
  unrolled<4>([&](int quarter) BT_INLINE {
    Register four = _mm512_set1_epi32(word(4 * quarter));
    unrolled<3>([&](int i) BT_INLINE { four = _mm512_mask_set1_epi32(four, 0x2222 << i, word(4 * quarter + i + 1)); });
    all = quarter == 0 ? four : _mm512_mask_mov_epi32(all, 0xf << 4 * quarter, four);
  });
  return Words(all);
#elif defined(CPU_CAPABILITY_AVX2)
  Register all = _mm256_set1_epi32(word(0));
  unrolled<7>([&](auto i) BT_INLINE { all = _mm256_blend_epi32(all, _mm256_set1_epi32(word(i + 1)), 2 << i.value); });
  return Words(all);
#else
  return words_from(word);
#endif
}

// Of each 16 bytes of a and b, the elements of the lower or the upper eight, in turns.
template <bool kUpper, typename V>
BT_FN V interleaved(V a, V b) {
  constexpr int kCount = sizeof(V) / sizeof(a[0]), kPer = 16 / sizeof(a[0]);
  return [&]<int... kIs>(std::integer_sequence<int, kIs...>) BT_INLINE {
    return __builtin_shufflevector(a, b, kIs / kPer * kPer + kUpper * kPer / 2 + kIs % kPer / 2 + kIs % 2 * kCount...);
  }(std::make_integer_sequence<int, kCount>{});
}

// Transposes the 4 x 4 words that four vectors have in each 16 bytes.
BT_FN void transpose_words(const Words* from, Words* to) {
  typedef u64 Pairs __attribute__((vector_size(sizeof(Words))));
  const Pairs lower[2] = {Pairs(interleaved<false>(from[0], from[1])), Pairs(interleaved<false>(from[2], from[3]))};
  const Pairs upper[2] = {Pairs(interleaved<true>(from[0], from[1])), Pairs(interleaved<true>(from[2], from[3]))};
  to[0] = Words(interleaved<false>(lower[0], lower[1]));
  to[1] = Words(interleaved<true>(lower[0], lower[1]));
  to[2] = Words(interleaved<false>(upper[0], upper[1]));
  to[3] = Words(interleaved<true>(upper[0], upper[1]));
}

// The four words from byte `at` on of each row, to four vectors.
BT_FN void gather_four_words(const LaneRows& rows, i64 at, Words* to) {
  Words pieces[4];  // 16 bytes each of rows i, i + 4, and so on
  unrolled<4>([&](auto i) BT_INLINE {
    const u8* const* row = rows.row + i;
#if defined(CPU_CAPABILITY_AVX512)
    Register v = _mm512_broadcast_i32x4(read<__m128i>(row[0] + at));
    v = _mm512_inserti32x4(v, read<__m128i>(row[4] + at), 1);
    v = _mm512_inserti32x4(v, read<__m128i>(row[8] + at), 2);
    pieces[i] = Words(_mm512_inserti32x4(v, read<__m128i>(row[12] + at), 3));
#elif defined(CPU_CAPABILITY_AVX2)
    pieces[i] = Words(_mm256_set_m128i(read<__m128i>(row[4] + at), read<__m128i>(row[0] + at)));
#else
    for (int lane = 0; lane < kWidth; lane += 4)
      std::memcpy(reinterpret_cast<u32*>(pieces + i) + lane, row[lane] + at, 16);
#endif
  });
  transpose_words(pieces, to);
}

// Whether the bytes of the weight that add_dots() takes are signed, and if not, whether it adds two products in 16
// bits. kExtended, here and in the kernels, stands for VNNI or Arm's DotProd.
#if defined(BT_NEON)
inline constexpr bool kSignedDots = true;
#else
inline constexpr bool kSignedDots = false;
#endif
#if defined(BT_X86_VECTORS)
template <bool kExtended>
inline constexpr bool kShortSums = !kExtended;
#else
template <bool kExtended>
inline constexpr bool kShortSums = false;
#endif

// Calls body(bool_constant<kExtended>) as suits this processor.
template <typename Body>
BT_FN void with_dot_extension(Body&& body) {
#if defined(CPU_CAPABILITY_AVX512) || defined(BT_NEON)
  if (processor().int8_dot) return body(std::true_type{});
#endif
  body(std::false_type{});
}

// The dot products of kRows rows of x with kSets weights, over kSteps steps of four bytes: each lane of totals[r][s]
// gains that of its bytes in weights[i][s] with bytes 4 i to 4 i + 3 of row r. No byte of x is -128. With kShortSums,
// kRun steps must fit in 16 bits. The sums take turns, so that no instruction waits for the one before it. The
// extensions' are in assembly, so that the rest of the build does not require them.
template <bool kExtended, int kSteps, int kRun, int kRows, int kSets>
BT_FN void add_dots(Ints (&totals)[kRows][kSets], const Words (*weights)[kSets], const u8* rows, i64 pitch) {
  [[maybe_unused]] Shorts runs[kRows][kSets] = {};
  Words held[kSets];
  unrolled<kSteps * kRows * kSets>([&](auto turn) BT_INLINE {
    constexpr int i = turn / kSets / kRows, r = turn / kSets % kRows, s = turn % kSets;
    const u8* x = rows + r * pitch;
    if constexpr (r == 0) {
      Words loaded = weights[i][s];
      if (kSets > 1) keep_in_register(loaded);
      held[s] = loaded;
    }
    const Words weight = held[s];
    Ints sums = totals[r][s];
    [[maybe_unused]] const Ints four = Ints{} + read<int>(x + 4 * i);
#if defined(BT_X86_VECTORS)
    if constexpr (kExtended && kSets == 1) {
      const int& in_memory = *reinterpret_cast<const int*>(x + 4 * i);
      asm("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sums) : "v"(weight), "m"(in_memory));
    } else if constexpr (kExtended) {
      asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weight), "v"(four));
    } else {
      const Shorts pairs = Shorts(BT_X86(maddubs_epi16)(Register(weight), Register(four)));
      Shorts run = i % kRun ? runs[r][s] + pairs : pairs;
      if (i % kRun) keep_in_register(run);
      runs[r][s] = run;
      if (i % kRun == kRun - 1 || i == kSteps - 1)
        sums += Ints(BT_X86(madd_epi16)(Register(run), BT_X86(set1_epi16)(1)));
      if (kRun == 1) keep_in_register(sums);
    }
#elif defined(BT_NEON)
    const int8x16_t a = int8x16_t(weight);
    if constexpr (kExtended) {
      const int8x16_t sixteen = kSteps % 4 ? int8x16_t(four) : read<int8x16_t>(x + i / 4 * 16);
#if defined(__ARM_FEATURE_DOTPROD)
      sums = vdotq_laneq_s32(sums, a, sixteen, i % 4);
#else
      asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.4b[%c3]" : "+w"(sums) : "w"(a), "w"(sixteen), "i"(i % 4));
#endif
    } else {
      const int8x16_t b = int8x16_t(four);
      sums = vpadalq_s16(sums, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
    }
#else
    // One product fits in 16 bits, which is the widest multiplication that every processor has for vectors.
    const Shorts products[2] = {Shorts(weight & 0x00ff00ffu) * (Shorts(Words(four) << 8 & 0xff00ff00u) >> 8),
                                Shorts(weight >> 8 & 0x00ff00ffu) * (Shorts(four) >> 8)};
    for (const Shorts& two : products) sums += (Ints(Words(two) << 16) >> 16) + (Ints(two) >> 16);
#endif
    totals[r][s] = sums;
  });
}

}  // namespace bt::cpu::BT_ISA
