// Products with x quantised to int8, once per call, in groups of 32 with float32 scales.
#include "ops/quant/integer_cpu.h"

#include "ops/quant/neon_cpu.h"
#include "ops/quant/paired_cpu.h"

namespace bt::cpu::BT_ISA {
namespace {

void quantise(const float* x, QType type, int zero, Group& group) {
  using V = Vec<float>;
  V absmax(0), nan_unless_finite(0);
  for (int i = 0; i < kGroupSize; i += kLanes<float>) {
    absmax = max_per_lane(absmax, load(x + i).abs());
    nan_unless_finite = math::fma(load(x + i), V(0), nan_unless_finite);
  }
  // A value that is not finite makes the scale NaN, and the codes 0.
  group.scale = max_lanes(absmax) / 127 + sum_lanes(nan_unless_finite);
  const bool usable = group.scale >= std::numeric_limits<float>::min();
  const float inverse = usable ? 1 / group.scale : 0;
  int codes[kGroupSize] = {}, sums[2] = {};
  // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
  for (int i = 0; usable && i < kGroupSize; ++i) codes[i] = int(math::bits_of(x[i] * inverse + 0x1.8p23f)) - 0x4b400000;
  for (int i = 0; i < kGroupSize; ++i) group.codes[i] = u8(codes[i]);
  for (int i = 0; i < 16; ++i) {
    sums[0] += codes[i];
    sums[1] += codes[16 + i];
  }
  group.start[0] = -zero * (type == kQ6_K ? sums[0] : sums[0] + sums[1]);
  group.start[1] = -zero * sums[1];
  if (has_min(type)) group.sum = group.scale * float(sums[0] + sums[1]);
}

#if !defined(BT_NEON)
// One row of x against n rows of the weight. Lanes run along the depth.
template <QType kType, bool kExtended>
void integer_dots(const Group* x, const u8* weight, const Packed& w, i64 n, float* out) {
  constexpr int kGroups = block_groups(kType);
  for_four_streams(weight, w.stride, n, [&](const u8* const* rows, i64 column, i64 spacing) {
    Floats8 sums[4] = {};
    const Group* groups = x;
    for (i64 at = 0, end = w.columns / block_values(kType) * block_bytes(kType); at < end;
         at += block_bytes(kType), groups += kGroups) {
      // Lane by lane for a K block, and an eighth in each lane for the others.
      Floats8 x_sums = groups->sum / 8 - Floats8{};
      if constexpr (kGroups == 8) {
        for (int i = 0; i < 8; ++i) x_sums[i] = groups[i].sum;
      }
      Floats8 scales[4][2];
      BT_UNROLL_GROUPS
      for (int j = 0; j < 4; ++j) {
        prefetch_block<kType>(rows[j] + at);
        const BlockScales block = block_scales<kType>(rows[j] + at);
        scales[j][0] = block.scale[0];
        scales[j][1] = block.scale[1];
        if (has_min(kType)) sums[j] = multiply_add(block.min, x_sums, sums[j]);
      }
      BT_UNROLL_GROUPS
      for (int g = 0; g < kGroups; ++g) {
        const Group& group = groups[g];
        const int low = group.start[0], high = group.start[1];
        const Ints8 start = kZeroToCorrect<kType> == 0 ? Ints8{}
                            : kType == kQ6_K           ? Ints8{low, 0, 0, 0, high, 0, 0, 0}
                                                       : Ints8{low};
        BT_UNROLL_GROUPS
        for (int j = 0; j < 4; ++j) {
          Ints8 dot[1] = {start};
          add_products<kType, kExtended, 1>(dot, [&](int, int) BT_INLINE {
            return std::pair{Ints8(group_codes<kType>(rows[j] + at, g)), read<Ints8>(group.codes)};
          });
          const Floats8 scale = kGroups == 1     ? scales[j][0]
                                : kType == kQ6_K ? spread(scales[j][g / 4], g % 4 * 2, g % 4 * 2 + 1)
                                                 : spread(scales[j][0], g, g);
          sums[j] = multiply_add(__builtin_convertvector(dot[0], Floats8), scale * group.scale, sums[j]);
        }
      }
    }
    for (int j = 0; j < 4; ++j) {
      const Floats8 s = sums[j];
      out[column + j * spacing] = ((s[0] + s[4]) + (s[2] + s[6])) + ((s[1] + s[5]) + (s[3] + s[7]));
    }
  });
}
#endif

// The rows of x, as the kernel for few rows takes them.
template <QType kType, bool kExtended>
struct StreamedRows {
  StreamedRows(const Group* groups, i64) : groups(groups) {}
  void dots(i64 first, const u8* weight, const Packed& w, i64 n, float* out) const {
    integer_dots<kType, kExtended>(groups + first, weight, w, n, out);
  }

  const Group* groups;
};

#if defined(CPU_CAPABILITY_AVX512)
template <QType kType, bool kExtended>
  requires(kType >= kQ4_K)
struct StreamedRows<kType, kExtended> {
  StreamedRows(const Group* groups, i64 count) : blocks(count / 8) {
    for (i64 i = 0; i < count / 8; ++i) blocks[i] = PairedBlock<kType>(groups + 8 * i);
  }
  void dots(i64 first, const u8* weight, const Packed& w, i64 n, float* out) const {
    paired_dots<kType>(blocks + first / 8, weight, w, n, out);
  }

  Scratch<PairedBlock<kType>> blocks;
};
#endif

template <QType kType>
void unpack_row(const u8* block, i64 next_row, i64 count, Group* groups) {
  for (const Group* end = groups + count; groups < end; block += block_bytes(kType)) {
    for (int byte = 0; byte < kBytesOf<kType>; byte += 64) __builtin_prefetch(block + next_row + byte);
    const BlockScales scales = block_scales<kType>(block);
    BT_UNROLL_GROUPS
    for (int g = 0; g < kGroupsOf<kType>; ++g, ++groups) {
      const Codes codes = group_codes<kType>(block, g);
      std::memcpy(groups->codes, &codes, kGroupSize);
      groups->scale = scale_of<kType>(scales, g, 0);
      groups->min = kType == kQ6_K ? scale_of<kType>(scales, g, 1) : scales.min[g];
    }
  }
}

// kRows rows of groups against kVectors vectors of a panel of them. Lanes are outputs, so nothing is summed across
// lanes.
template <QType kType, bool kExtended, int kRows, int kVectors>
void integer_tile(const Multiply<float>& job, const float* a, const float* b, float* c) {
  constexpr int kParts = kType == kQ6_K ? 2 : 1, kSteps = 8 / kParts, kPitch = kPanelWidth<float>,
                kCount = kRows * kVectors;
  const i64 a_stride = job.a_stride;
  Floats sums[kCount] = {};
  for (const float* end = a + job.depth; a < end; a += kWords, b += kWords * kPitch) {
    const auto x = [=](int n, int word) BT_INLINE { return a + n / kVectors * a_stride + word; };
    const auto w = [=](int n, int word) BT_INLINE { return b + n % kVectors * kLanes<float> + word * kPitch; };
    BT_UNROLL_GROUPS
    for (int part = 0; part < kParts; ++part) {
      Ints dots[kCount];
      BT_UNROLL_GROUPS
      for (int n = 0; n < kCount; ++n)
        dots[n] = Ints{} + (kZeroToCorrect<kType> ? read<int>(x(n, kExtraWord + part)) : 0);
      add_products<kType, kExtended, kSteps>(dots, [&](int i, int n) BT_INLINE {
        return std::pair{read<Ints>(w(n, part * kSteps + i)), Ints{} + read<int>(x(n, part * kSteps + i))};
      });
      BT_UNROLL_GROUPS
      for (int n = 0; n < kCount; ++n) {
        const Floats scale = read<Floats>(w(n, kScaleWord + part)) * *x(n, kScaleWord);
        sums[n] = multiply_add(__builtin_convertvector(dots[n], Floats), scale, sums[n]);
        if (has_min(kType))
          sums[n] = multiply_add(read<Floats>(w(n, kExtraWord)), *x(n, kExtraWord) - Floats{}, sums[n]);
      }
    }
  }
  BT_UNROLL_GROUPS
  for (int n = 0; n < kCount; ++n) {
    float* target = c + n / kVectors * job.c_pitch + n % kVectors * kLanes<float>;
    const Floats total = job.accumulate ? sums[n] + read<Floats>(target) : sums[n];
    std::memcpy(target, &total, sizeof total);
  }
}

template <QType kType, bool kExtended>
void integer_multiply(const Multiply<float>& job) {
  constexpr int kVectors = kRegisters >= 32 ? 2 : 1;
  for (i64 column = 0; column < job.n; column += kVectors * kLanes<float>) {
    const bool whole = job.n - column > (kVectors - 1) * kLanes<float>;
    for (i64 row = 0; row < job.m; row += whole && job.m == kTileRows ? kTileRows : 1) {
      const auto tile = !whole               ? integer_tile<kType, kExtended, 1, 1>
                        : job.m == kTileRows ? integer_tile<kType, kExtended, kTileRows, kVectors>
                                             : integer_tile<kType, kExtended, 1, kVectors>;
      tile(job, job.a + row * job.a_stride, job.b + column, job.c + row * job.c_pitch + column);
    }
  }
}

// Once unpacked, the formats differ in only four ways.
constexpr QType unpacked_like(QType type) { return has_min(type) ? kQ5_1 : type == kQ4_0 ? kQ5_0 : type; }

template <QType kType, bool kExtended>
void run(const PackedLinearParams& p, const Block& x, const u8* weight, const PackedEpilogue& finish) {
  const Packed& w = p.weight;
  const i64 count = w.columns / kGroupSize;
  const Scratch<Group> groups(p.rows * count);
  parallel_for(p.rows, 2 * w.columns, [&](i64 begin, i64 end) {
    const Scratch<float> staging(w.columns);
    for (i64 row = begin; row < end; ++row) {
      const float* values = read_row<float>(x.at(row, 0).data, x.dtype, x.step, w.columns, staging);
      for (i64 g = 0; g < count; ++g)
        quantise(values + g * kGroupSize, kType, kZeroToCorrect<kType>, groups[row * count + g]);
    }
  });

  if (p.rows <= 3) {
    const StreamedRows<kType, kExtended> streamed(groups, p.rows * count);
    const auto compute = [&](i64 column, i64 n, float* sums, i64 pitch) {
      // Further rows find a piece of the weight in cache.
      const i64 piece = p.rows == 1 ? n : 64;
      for (i64 j = 0; j < n; j += piece) {
        for (i64 row = 0; row < p.rows; ++row) {
          streamed.dots(row * count, weight + (column + j) * w.stride, w, min(piece, n - j), sums + row * pitch + j);
        }
      }
    };
    return stream_columns<float>(p.rows, w.rows, w.columns, compute, finish);
  }

  const Block left = {groups, kF32, count * kWords, 1};
  const auto load_left = [&](i64 row, i64 rows, i64 k, i64 depth, float* to, i64 pitch) {
    read_block(left.at(row, k), rows, depth, to, pitch);
  };
  const auto load_right = [&](i64 row, i64 rows, i64 k, i64 depth, float* to, i64 pitch) {
    const u8* corner = weight + row * w.stride + k / kWords / block_groups(kType) * block_bytes(kType);
    load_transposed(rows, depth, to, pitch, [&](i64 i, float* words) {
      unpack_row<kType>(corner + i * w.stride, 4 * w.stride, depth / kWords, reinterpret_cast<Group*>(words));
    });
  };
  gemm<float>({p.rows, w.rows, count * kWords, load_left, load_right, finish, Product::plain,
               integer_multiply<unpacked_like(kType), kExtended>, block_groups(kType) * kWords});
}

}  // namespace

void integer_linear(const PackedLinearParams& p, const void* x, const u8* weight, const void*, const void* bias,
                    void* y) {
  with_qtype(p.weight.type, [&](auto type) {
#if defined(BT_NEON)
    if (processor().int8_dot) return run<type.value, true>(p, matrix(x, p.x), weight, {p, nullptr, bias, y});
#endif
    run<type.value, false>(p, matrix(x, p.x), weight, {p, nullptr, bias, y});
  });
}

}  // namespace bt::cpu::BT_ISA
