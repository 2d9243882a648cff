// Up to eight rows of half activations times a Q4_K or Q5_K weight, in one pass over the weight. Its codes go straight
// into a left operand, as the exact halves 128 + code, and each group's scale and minimum are applied to its sums:
//
//   sum of (d s code - m t) x  =  d s (sum((128 + code) x) + z) + m t z / 128,  where z = sum(-128 x)
#pragma once
#include "gpu/dense.h"
#include "ops/quant/linear_gpu.h"

namespace bt {
namespace gpu {

// A block owns 16 rows of the weight, and its warps take turns at their blocks. A lane takes eight consecutive values
// of each group, and the same of x. That permutes the depth of both operands alike.
template <typename T, QType kType>
struct PackedOnFragments {
  typedef PackedLinearParams Params;
  BT_CONST DType kFragments = DTypeOf<T>::value;
  BT_CONST int kWarps = 8, kThreads = kWarps * kWarp, kResidentBlocks = 2, kGroups = block_groups(kType);
  struct Shared {
    alignas(16) float sums[kWarps][kFragment][kGemvMostRows];
  };

  // A lane's share of one block.
  struct Block {
    u64 header[2], fifth_bits, nibbles[kGroups / 2];
  };

  // They are kept in registers, or nvcc puts them together again for each use.
  struct Constants {
    Fragment<T> offset;  // of -128
    u32 exponents;       // the top byte of 2^23 as a float, two zeros, and the top byte of 128 in T
  };

  static BT_FN Constants held_constants() {
    Constants c = {filled_with<T>(-128.0f), u32(afresh(kFragments == kBF16 ? 0x4b000043 : 0x4b000058))};
    BT_UNROLL
    for (int i = 0; i < 4; ++i) c.offset.pair[i] = afresh(int(c.offset.pair[i]));
    return c;
  }

  static BT_FN u64 eight_bytes(BT_GLOBAL const u8* from) {
    touch(from, 8);
    return *(BT_GLOBAL const u64*)from;
  }

  static BT_FN Block load_block(BT_GLOBAL const u8* from, int first) {
    Block block = {{eight_bytes(from), eight_bytes(from + 8)}, 0, {}};
    if (kType == kQ5_K) block.fifth_bits = eight_bytes(from + 16 + first);
    BT_UNROLL
    for (int i = 0; i < kGroups / 2; ++i)
      block.nibbles[i] = eight_bytes(from + block_bytes(kType) - 128 + i * kGroupSize + first);
    return block;
  }

  // Codes 2 i and 2 i + 1 of the lane's eight in group g. A code is the low byte of 128 in bfloat16, and an eighth of
  // it in float16.
  static BT_FN u32 pair_of(Constants c, BT_LOCAL const Block& block, int g, int i) {
    const u32 nibbles = u32(block.nibbles[g / 2] >> i / 2 * 32), fifth_bits = u32(block.fifth_bits >> i / 2 * 32);
    const u32 codes = (nibbles >> g % 2 * 4 & 0x0f0f0f0fu) | (fifth_bits >> g & 0x01010101u) << 4;
    const u32 order = i % 2 ? 0x4342 : 0x4140;
    return permute_bytes(kFragments == kBF16 ? codes : codes << 3, c.exponents, order);
  }

  // factor times byte i of a word, by way of the float 2^23 + byte.
  static BT_FN float times_byte(Constants c, float factor, u32 bytes, int i) {
    return math::fma(math::from_bits(permute_bytes(bytes, c.exponents, 0x7550 + i)), factor, -8388608.0f * factor);
  }

  // `sums` has the lane's two rows of the weight by its two rows of x.
  static BT_FN void add_block(Place at, BT_LOCAL const Block* blocks, BT_GLOBAL const T* x, Constants c,
                              BT_LOCAL float* sums) {
    BT_UNROLL
    for (int g = 0; g < kGroups; ++g) {
      const RawPack values = load_dense(x + g * kGroupSize);
      RightFragment<T> right[2];
      Sums of_offset = {};
      BT_UNROLL
      for (int i = 0; i < 2; ++i) {
        right[i] = transposed_as_right(at, Fragment<T>{{values.word[2 * i], 0, values.word[2 * i + 1], 0}});
        mma(at, of_offset, c.offset, right[i]);
      }
      Sums of_codes = of_offset;
      BT_UNROLL
      for (int i = 0; i < 4; i += 2) {
        const Fragment<T> codes = {{pair_of(c, blocks[0], g, i), pair_of(c, blocks[1], g, i),
                                    pair_of(c, blocks[0], g, i + 1), pair_of(c, blocks[1], g, i + 1)}};
        mma(at, of_codes, codes, right[i / 2]);
      }
      BT_UNROLL
      for (int e = 0; e < 4; ++e) {
        BT_LOCAL const u64* header = blocks[e / 2].header;
        const u32 late = u32(header[1] >> 32);
        const u32 s = six_bit_scales(u32(header[0] >> 32), late, false, g / 4),
                  t = six_bit_scales(u32(header[1]), late, true, g / 4);
        const float scale = times_byte(c, widen(f16(u16(header[0]))), s, g % 4);
        const float shift = times_byte(c, widen(f16(u16(header[0] >> 16))) * (1.0f / 128), t, g % 4);
        sums[e] = math::fma(scale, of_codes.v[e], math::fma(shift, of_offset.v[e], sums[e]));
      }
    }
  }

  // A row past the last stands for that one, in the weight and in x.
  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* x,
                        BT_GLOBAL const u8* weight, BT_GLOBAL const void* scales, BT_GLOBAL const void* bias,
                        BT_GLOBAL void* y) {
    const int row = fragment_row(at), column = fragment_column(at), first = column / 2 * kPack;
    const i64 top = at.block * kFragment;
    BT_GLOBAL const u8* upper = weight + min(top + row, p.weight.rows - 1) * p.weight.stride;
    BT_GLOBAL const u8* lower = weight + min(top + row + 8, p.weight.rows - 1) * p.weight.stride;
    BT_GLOBAL const T* values = (BT_GLOBAL const T*)x + offset(p.x, min(i64(row), p.rows - 1)) + first;

    const Constants constants = held_constants();
    float sums[4] = {};
    BT_ROLLED
    for (u32 i = warp_uniform(warp_of(at)); i < u32(p.weight.columns / block_values(kType)); i += kWarps) {
      const u64 start = u64(i) * block_bytes(kType);
      const Block blocks[2] = {load_block(upper + start, first), load_block(lower + start, first)};
      add_block(at, blocks, values + u64(i) * block_values(kType), constants, sums);
    }

    BT_UNROLL
    for (int e = 0; e < 4; ++e) shared.sums[warp_of(at)][row + rows_down(e)][column + columns_along(e)] = sums[e];
    barrier();
    const int token = at.rank % kGemvMostRows, output = at.rank / kGemvMostRows * kPack;
    if (output >= kFragment) return;
    Pack totals = splat(0.0f);
    for (int warp = 0; warp < kWarps; ++warp) {
      BT_UNROLL
      for (int i = 0; i < kPack; ++i) totals.v[i] += shared.sums[warp][output + i][token];
    }
    const PackedProblem<false, kType> problem = {&p, x, weight, scales, bias, y};
    PackedProblem<false, kType>::finish(problem, token, top + output, totals);
  }
};

BT_KERNEL_HALVES(PackedOnFragments, kQ4_K)
BT_KERNEL_HALVES(PackedOnFragments, kQ5_K)

}  // namespace gpu
}  // namespace bt
