// Up to 16 rows of half activations times a weight of a tuned type or int8, in one pass over the weight. Raw blocks are
// copied to shared memory, and their codes go straight into a left operand, as the exact halves offset + code. Each
// scale and min is applied to the sums:
//
//   sum of (scale (code - zero) + min) x  =  scale (sum((offset + code) x) + z) - min z / (offset + zero),
//   where z = sum(-(offset + zero) x)
#pragma once
#include "ops/quant/linear_gpu.h"

namespace bt {
namespace gpu {

// A decoder's source: a block at byte `start` of an array in shared memory.
template <QType kType>
struct SharedBlock {
  typedef ScalarArithmetic Arithmetic;

  BT_SHARED const u8* data;
  u32 start;

  template <typename U>
  static BT_FN u32 read(BT_LOCAL const SharedBlock& s, u32 at) {
    touch_shared(s.data + at, sizeof(U));
    return *(BT_SHARED const U*)(s.data + at);
  }

  static BT_FN u32 byte(BT_LOCAL const SharedBlock& s, int at) { return read<u8>(s, s.start + at); }
  static BT_FN u32 two_bytes(BT_LOCAL const SharedBlock& s, int at) { return read<u16>(s, s.start + at); }

  // It may read up to four bytes more.
  static BT_FN u32 word(BT_LOCAL const SharedBlock& s, int at) {
    if (block_bytes(kType) % 4 == 0) return read<u32>(s, s.start + at);
    if (block_bytes(kType) % 2 == 0) return permute_bytes(two_bytes(s, at), two_bytes(s, at + 2), 0x5410);
    const u32 first = (s.start + at) & ~3u;
    return permute_bytes(read<u32>(s, first), read<u32>(s, first + 4), 0x3210 + 0x1111 * ((s.start + at) & 3));
  }
};

struct PackedStagedParams {
  PackedLinearParams base;
  int splits;  // of the depth. With more than one, the sums go to partials[split][row][column].
};

// The groups of each row that a block stages at a time, of which each of its eight warps takes a run.
BT_FN constexpr int staged_groups(QType type) { return block_groups(type) == 8 ? 64 : 32; }

// A block owns 16 rows of the weight. A lane takes four consecutive values of each half group, and the same of x. That
// permutes the depth of both operands alike.
template <typename T, QType kType>
struct PackedStaged {
  typedef PackedStagedParams Params;
  typedef Decoder<kType, SharedBlock<kType>> D;
  BT_CONST DType kFragments = DTypeOf<T>::value;
  BT_CONST int kWarps = 8, kThreads = kWarps * kWarp, kResidentBlocks = 2;
  BT_CONST int kGroups = block_groups(kType), kRun = staged_groups(kType) / kWarps, kScales = format_of(kType).scales;
  // The pitch puts eight rows in different banks.
  BT_CONST int kSlabBytes = staged_groups(kType) / kGroups * block_bytes(kType), kPitch = kSlabBytes | 16;

  // A code is the low byte of a half, shifted as far up as it fits in float16. bfloat16 has room for seven bits, and
  // takes eight as two nibbles, on offsets of 128 and 2048.
  BT_CONST int kTop = format_of(kType).top, kShift = kFragments == kBF16 ? 0 : kTop < 32 ? 3 : kTop < 64 ? 2 : 0;
  BT_CONST bool kByNibbles = kFragments == kBF16 && kTop > 127;
  BT_CONST int kOffset = kFragments == kF16 ? 1024 >> kShift : kByNibbles ? 128 + 2048 : 128;
  BT_CONST int kCentre = kOffset + format_of(kType).zero;

  // The warps' sums take the blocks' place at the end.
  struct Shared {
    alignas(16) u8 bytes[kFragment * kPitch + 16];
  };
  static_assert(kFragment * kPitch >= 4 * kWarps * kFragment * kFragment, "the sums must fit");

  template <typename U>
  static BT_FN void copy_by(Place at, BT_SHARED u8* to, BT_GLOBAL const u8* from, int bytes) {
    BT_ROLLED
    for (int i = lane_of(at) * sizeof(U); i < bytes; i += kWarp * sizeof(U)) {
      touch(from + i, sizeof(U));
      *(BT_SHARED U*)(to + i) = *(BT_GLOBAL const U*)(from + i);
    }
  }

  // A warp copies a row.
  static BT_FN void stage(Place at, BT_SHARED u8* to, BT_GLOBAL const u8* from, int bytes, int alignment) {
    if ((alignment | bytes) % 2) return copy_by<u8>(at, to, from, bytes);
    if ((alignment | bytes) % 16) return copy_by<u16>(at, to, from, bytes);
    BT_UNROLL
    for (int first = 0; first < kSlabBytes; first += 16 * kWarp) {
      const int i = first + 16 * lane_of(at);
      if (i < bytes) copy_async(to + i, from + i, true);
    }
  }

  // The low bytes of its halves are the codes of the lane's two rows, and `high` is their high byte.
  static BT_FN Fragment<T> left_operand(u32 upper, u32 lower, u32 high) {
    return {{permute_bytes(upper, high, 0x4140), permute_bytes(lower, high, 0x4140), permute_bytes(upper, high, 0x4342),
             permute_bytes(lower, high, 0x4342)}};
  }

  static BT_FN u64 four_values(BT_GLOBAL const T* from) {
    touch(from, 8);
    return *(BT_GLOBAL const u64*)from;
  }

  // Group g of the blocks of the lane's two rows, by eight rows of x, and with kSixteen by eight more.
  template <bool kSixteen>
  static BT_FN void add_group(Place at, BT_LOCAL const SharedBlock<kType>* blocks, int g, BT_GLOBAL const T* x,
                              BT_GLOBAL const T* more_x, Fragment<T> centre, BT_LOCAL Sums& sums) {
    RightFragment<T> right[2];
    BT_UNROLL
    for (int h = 0; h < 2; ++h) {
      const u64 first = four_values(x + 16 * h), second = kSixteen ? four_values(more_x + 16 * h) : 0;
      right[h] = transposed_as_right(at, Fragment<T>{{u32(first), u32(second), u32(first >> 32), u32(second >> 32)}});
    }
    BT_UNROLL
    for (int part = 0; part < kScales; ++part) {
      Sums of_centre = {};
      BT_UNROLL
      for (int h = part; h < part + 2 / kScales; ++h) mma(at, of_centre, centre, right[h]);
      Sums of_codes = of_centre;
      BT_UNROLL
      for (int h = part; h < part + 2 / kScales; ++h) {
        const int i = 4 * h + (fragment_column(at) / 2 & 3);
        const u32 upper = D::codes(blocks[0], g, i), lower = D::codes(blocks[1], g, i);
        if (kByNibbles) {
          mma(at, of_codes, left_operand(byte_fields(upper, 0, 4), byte_fields(lower, 0, 4), 0x43), right[h]);
          mma(at, of_codes, left_operand(byte_fields(upper, 4, 4), byte_fields(lower, 4, 4), 0x45), right[h]);
        } else {
          mma(at, of_codes,
              left_operand(upper << kShift, lower << kShift, kFragments == kBF16 ? 0x43 : 0x64 - 4 * kShift), right[h]);
        }
      }
      BT_UNROLL
      for (int lower = 0; lower < 2; ++lower) {
        const float scale = D::scale(blocks[lower], g, part),
                    shift = D::min(blocks[lower], g, part) * (-1.0f / kCentre);
        BT_UNROLL
        for (int j = 0; j < (kSixteen ? 4 : 2); ++j) {
          const int e = in_row(lower, j);
          if (format_of(kType).has_min) sums.v[e] = math::fma(shift, of_centre.v[e], sums.v[e]);
          sums.v[e] = math::fma(scale, of_codes.v[e], sums.v[e]);
        }
      }
    }
  }

  // The first `count` groups of the warp's run.
  template <bool kSixteen>
  static BT_FN void add_run(Place at, BT_SHARED const Shared& shared, int count, BT_GLOBAL const T* x,
                            BT_GLOBAL const T* more_x, BT_LOCAL Sums& sums) {
    const Fragment<T> centre = filled_with<T>(-float(kCentre));
    // Four groups at a time, or the compiler reads so far ahead that it runs out of registers.
    BT_ROLLED
    for (u32 first = 0; first < kRun; first += 4) {
      BT_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int g = (first & 4) + i;
        if ((kGroups == 1 || i == 0) && g >= count) return;
        SharedBlock<kType> blocks[2];
        BT_UNROLL
        for (int lower = 0; lower < 2; ++lower) {
          blocks[lower].data = shared.bytes;
          blocks[lower].start = (fragment_row(at) + 8 * lower) * kPitch + warp_of(at) * (kSlabBytes / kWarps) +
                                g / kGroups * block_bytes(kType);
        }
        add_group<kSixteen>(at, blocks, g % kGroups, x + g * kGroupSize, more_x + g * kGroupSize, centre, sums);
      }
    }
  }

  // A row past the last stands for that one, in the weight and in x.
  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& params, BT_GLOBAL const void* x,
                        BT_GLOBAL const u8* weight, BT_GLOBAL const void* scales, BT_GLOBAL const void* bias,
                        BT_GLOBAL void* y, BT_GLOBAL float* partials) {
    BT_CONSTANT PackedLinearParams& p = params.base;
    const int split = u32(at.block) % params.splits, warp = warp_uniform(warp_of(at)), row = fragment_row(at);
    const i64 top = i64(u32(at.block) / params.splits) * kFragment;
    BT_GLOBAL const T* own = (BT_GLOBAL const T*)x + 2 * fragment_column(at) + warp * kRun * kGroupSize;
    BT_GLOBAL const T* values = own + offset(p.x, min(i64(row), p.rows - 1));
    BT_GLOBAL const T* more_values = own + offset(p.x, min(i64(row + 8), p.rows - 1));
    BT_GLOBAL const u8* upper = weight + min(top + warp, p.weight.rows - 1) * p.weight.stride;
    BT_GLOBAL const u8* lower = weight + min(top + warp + 8, p.weight.rows - 1) * p.weight.stride;

    Sums sums = {};
    const u32 groups = u32(p.weight.columns / kGroupSize), slab = staged_groups(kType);
    BT_ROLLED
    for (u32 first = split * slab; first < groups; first += params.splits * slab) {
      const int count = min(slab, groups - first), bytes = count / kGroups * block_bytes(kType);
      const u64 start = u64(first / kGroups) * block_bytes(kType), column = u64(first) * kGroupSize;
      stage(at, shared.bytes + warp * kPitch, upper + start, bytes, p.weight.alignment);
      stage(at, shared.bytes + (warp + 8) * kPitch, lower + start, bytes, p.weight.alignment);
      await_copies();
      barrier();
      if (p.rows > 8) {
        add_run<true>(at, shared, count - warp * kRun, values + column, more_values + column, sums);
      } else {
        add_run<false>(at, shared, count - warp * kRun, values + column, values, sums);
      }
      barrier();
    }

    BT_SHARED float* stored = (BT_SHARED float*)shared.bytes;  // [warp][row of the weight][row of x]
    BT_UNROLL
    for (int e = 0; e < 8; ++e)
      stored[(warp * kFragment + row + rows_down(e)) * kFragment + fragment_column(at) + columns_along(e)] = sums.v[e];
    barrier();
    const int token = at.rank % kFragment, output = at.rank / kFragment * kPack;
    if (output >= kFragment || token >= p.rows) return;
    Pack totals = splat(0.0f);
    for (int from = 0; from < kWarps; ++from) {
      BT_UNROLL
      for (int i = 0; i < kPack; ++i) totals.v[i] += stored[(from * kFragment + output + i) * kFragment + token];
    }
    const PackedProblem<false, kType> problem = {&p, x, weight, scales, bias, y};
    if (params.splits == 1) return PackedProblem<false, kType>::finish(problem, token, top + output, totals);
    BT_GLOBAL float* to = partials + (split * p.rows + token) * p.weight.rows + top + output;
    BT_UNROLL
    for (int i = 0; i < kPack; ++i) {
      if (top + output + i >= p.weight.rows) break;
      touch(to + i, 4);
      to[i] = totals.v[i];
    }
  }
};

#define BT_STAGED(name) BT_KERNEL_HALVES(PackedStaged, k##name)
BT_TUNED_TYPES(BT_STAGED)
BT_STAGED(Int8)

}  // namespace gpu
}  // namespace bt
