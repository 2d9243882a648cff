#include "cpu/random.h"

#include "common/philox.h"
#include "cpu/vec.h"

namespace bt::cpu::BT_ISA {
namespace {

#if defined(BT_X86_VECTORS)
// A word lives in the low half of a 64-bit lane. The multiplier ignores the high half, which is left to hold anything.
constexpr int kWide = kLanes<double>, kChains = kRegisters / 8;
typedef u64 Wide __attribute__((vector_size(8 * kWide)));
typedef u32 Narrow __attribute__((vector_size(4 * kWide)));

BT_FN Wide times(Wide words, u32 constant) {
#if defined(CPU_CAPABILITY_AVX512)
  return Wide(_mm512_mul_epu32(__m512i(words), _mm512_set1_epi64(constant)));
#else
  return Wide(_mm256_mul_epu32(__m256i(words), _mm256_set1_epi64x(constant)));
#endif
}

// Each round depends on the one before, so several vectors are interleaved to hide the latency.
BT_FN void vector_blocks(u64 key, u64 counter, const u64* blocks, u32* words, i64 pitch) {
  Wide c[kChains][4];
  BT_UNROLLED
  for (int n = 0; n < kChains; ++n) {
    std::memcpy(&c[n][0], blocks + n * kWide, sizeof(Wide));
    c[n][0] += counter;
    c[n][1] = c[n][0] >> 32;
    c[n][2] = Wide(c[n][0] < counter) & 1;
    c[n][3] = Wide{};
  }
  u32 k0 = u32(key), k1 = u32(key >> 32);
  BT_UNROLLED
  for (int round = 0; round < 10; ++round, k0 += kPhiloxBump0, k1 += kPhiloxBump1) {
    BT_UNROLLED
    for (int n = 0; n < kChains; ++n) {
      const Wide first = times(c[n][0], kPhiloxFactor0), second = times(c[n][2], kPhiloxFactor1);
      c[n][0] = (second >> 32) ^ c[n][1] ^ k0;
      c[n][1] = second;
      c[n][2] = (first >> 32) ^ c[n][3] ^ k1;
      c[n][3] = first;
    }
  }
  BT_UNROLLED
  for (int i = 0; i < 4 * kChains; ++i) {
    const Narrow low = __builtin_convertvector(c[i / 4][i % 4], Narrow);
    std::memcpy(words + i % 4 * pitch + i / 4 * kWide, &low, sizeof(low));
  }
}
#elif defined(BT_NEON)
constexpr int kWide = 4, kChains = 2;

// The low words of four 64-bit numbers, and the high ones.
BT_FN uint32x4x2_t halves(uint64x2_t first, uint64x2_t second) {
  return vuzpq_u32(vreinterpretq_u32_u64(first), vreinterpretq_u32_u64(second));
}

BT_FN uint32x4x2_t times(uint32x4_t words, u32 constant) {
  return halves(vmull_n_u32(vget_low_u32(words), constant), vmull_high_n_u32(words, constant));
}

BT_FN void vector_blocks(u64 key, u64 counter, const u64* blocks, u32* words, i64 pitch) {
  uint32x4_t c[kChains][4];
  BT_UNROLLED
  for (int n = 0; n < kChains; ++n) {
    const uint64_t* from = reinterpret_cast<const uint64_t*>(blocks) + n * kWide;
    const uint64x2_t base = vdupq_n_u64(counter), first = vld1q_u64(from) + base, second = vld1q_u64(from + 2) + base;
    const uint32x4x2_t sum = halves(first, second);
    c[n][0] = sum.val[0];
    c[n][1] = sum.val[1];
    c[n][2] = halves(vcltq_u64(first, base), vcltq_u64(second, base)).val[0] & 1;
    c[n][3] = vdupq_n_u32(0);
  }
  u32 k0 = u32(key), k1 = u32(key >> 32);
  BT_UNROLLED
  for (int round = 0; round < 10; ++round, k0 += kPhiloxBump0, k1 += kPhiloxBump1) {
    BT_UNROLLED
    for (int n = 0; n < kChains; ++n) {
      const uint32x4x2_t first = times(c[n][0], kPhiloxFactor0), second = times(c[n][2], kPhiloxFactor1);
      c[n][0] = second.val[1] ^ c[n][1] ^ k0;
      c[n][1] = second.val[0];
      c[n][2] = first.val[1] ^ c[n][3] ^ k1;
      c[n][3] = first.val[0];
    }
  }
  BT_UNROLLED
  for (int i = 0; i < 4 * kChains; ++i) vst1q_u32(words + i % 4 * pitch + i / 4 * kWide, c[i / 4][i % 4]);
}
#endif

}  // namespace

void stream_blocks(u64 key, u64 counter, const u64* blocks, i64 n, u32* words, i64 pitch) {
  i64 i = 0;
#if defined(BT_X86_VECTORS) || defined(BT_NEON)
  for (; i + kChains * kWide <= n; i += kChains * kWide) vector_blocks(key, counter, blocks + i, words + i, pitch);
#endif
  for (; i < n; ++i) {
    const PhiloxBlock block = stream_block(key, counter, blocks[i]);
    for (int w = 0; w < 4; ++w) words[w * pitch + i] = block.word[w];
  }
}

}  // namespace bt::cpu::BT_ISA
