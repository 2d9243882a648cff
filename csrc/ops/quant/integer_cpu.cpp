// Products of GGUF blocks with x quantised to int8, once per call, in groups of 32 with float32 scales. A group of the
// weight is decoded once, into registers, and meets the rows of x one after another, so each row costs the same.
#include "ops/quant/integer_cpu.h"

namespace bt::cpu::BT_ISA {
namespace {

// A group of x. The sums are of its codes, for each part that has its own scale in the weight.
struct Group {
  u8 codes[kGroupSize];
  float scale;
  union {
    float sum[2];  // for weights that have a min
    int start[2];  // for the others: the sum times minus their zero
  };
};

// Signed products take 8-bit codes as they are stored.
constexpr bool is_centred(QType type) { return kSignedDots && format_of(type).top > 127; }

// A type that is not unrolled is decoded to memory first, and multiplied as this one is.
constexpr QType multiplied_as(QType type) { return is_unrolled(type) ? type : format_of(type).has_min ? kQ2_K : kIQ2_XS; }

// Two products with 8-bit codes overflow 16 bits. Where they are added so, a group of x is stored as two, with the low
// and the high digits of its codes in base 16, which are from -8 to 8.
constexpr int digits_for(QType type, bool short_sums) { return short_sums && format_of(type).top > 127 ? 2 : 1; }

// Quantises a row of x, to groups that are `pitch` apart.
void quantise(const float* values, i64 count, QType type, int digits, Group* to, i64 pitch) {
  const BlockFormat format = format_of(multiplied_as(type));
  const int zero = is_centred(type) ? 0 : format_of(type).zero;
  for (i64 g = 0; g < count; ++g, values += kGroupSize, to += pitch) {
    to->scale = int8_step(values, kGroupSize);
    round_to_int8(values, kGroupSize, to->scale, to->codes);
    const int low = sum_of_int8(to->codes, 16), high = sum_of_int8(to->codes + 16, 16);
    const int sums[2] = {format.scales == 2 ? low : low + high, high};
    for (int h = 0; h < 2; ++h) {
      if (format.has_min) {
        to->sum[h] = float(sums[h]);
      } else {
        to->start[h] = -zero * sums[h];
      }
    }
    if (digits == 1) continue;
    for (int i = 0; i < kGroupSize; ++i) {
      to[1].codes[i] = u8((int8_t(to->codes[i]) + 8) >> 4);
      to->codes[i] -= u8(to[1].codes[i] << 4);
    }
  }
}

// Adds to sums[r] the product of a group of the weight with that of row r of x.
template <QType kType, bool kExtended, int kRows>
BT_FN void add_products(const LaneGroup& group, const Group* x, Floats* sums) {
  constexpr int kScales = format_of(kType).scales, kTop = format_of(kType).top;
  constexpr bool kHasMin = format_of(kType).has_min;
  constexpr int kDigits = digits_for(kType, kShortSums<kExtended>), kSteps = 8 / kScales;
  constexpr int kRun = kShortSums<kExtended> ? 32767 / (2 * kTop * (kDigits == 2 ? 8 : 127)) : 1;
  Words weights[8][1];
  unrolled<8>([&](auto i) BT_INLINE { weights[i][0] = group.codes[i] ^ (is_centred(kType) ? 0x80808080u : 0); });
  Floats totals[kRows];
  unrolled<kScales>([&](auto h) BT_INLINE {
    Ints dots[kRows * kDigits][1] = {};
    if (!kHasMin && !is_centred(kType))
      unrolled<kRows>([&](auto r) BT_INLINE { dots[r * kDigits][0] += x[r * kDigits].start[h]; });
    add_dots<kExtended, kSteps, kRun>(dots, weights + h * kSteps, x->codes + 16 * h, sizeof(Group));
    unrolled<kRows>([&](auto r) BT_INLINE {
      if constexpr (kDigits == 2) dots[2 * r][0] += dots[2 * r + 1][0] * 16;
      const Floats dot = to_floats(dots[r * kDigits][0]);
      totals[r] = h == 0 ? dot * group.scale[h] : multiply_add(dot, group.scale[h], totals[r]);
      if (kHasMin) totals[r] = multiply_add(group.min[h], splat(x[r * kDigits].sum[h]), totals[r]);
    });
  });
  unrolled<kRows>([&](auto r) BT_INLINE { sums[r] = multiply_add(totals[r], splat(x[r * kDigits].scale), sums[r]); });
}

// sums[r] = row r of x times the kWidth rows of the weight. `next` is as for prefetch_rows_after.
template <QType kType, bool kExtended, bool kOneRow>
void multiply_rows(const Packed& w, const LaneRows& given, const u8* next, const Group* x, i64 m, Floats* sums) {
  constexpr int kDigits = digits_for(kType, kShortSums<kExtended>), kAtOnce = 4 / kDigits;
  const LaneRows rows = given;
  Floats only = {};
  for (i64 r = 0; r < m; ++r) sums[r] = Floats{};
  const auto add_group = [&](const LaneGroup& group) BT_INLINE {
    if constexpr (kOneRow) {
      add_products<kType, kExtended, 1>(group, x, &only);
      x += kDigits;
    } else {
      Floats *to = sums, *end = sums + m;
      BT_NOT_UNROLLED
      for (; end - to >= kAtOnce; to += kAtOnce, x += kAtOnce * kDigits) add_products<kType, kExtended, kAtOnce>(group, x, to);
      BT_NOT_UNROLLED
      for (; to < end; ++to, x += kDigits) add_products<kType, kExtended, 1>(group, x, to);
    }
  };
  if constexpr (is_unrolled(kType)) {
    constexpr int kBytes = block_bytes(kType);
    for (i64 start = 0, end = w.columns / block_values(kType) * kBytes; start < end; start += kBytes) {
      prefetch_rows_after<kBytes>(next, start);
      for_groups<kType>(rows, start, add_group);
    }
  } else {
    for (i64 first = 0, count = w.columns / kGroupSize; first < count; first += kSlabGroups) {
      const i64 slab = min<i64>(kSlabGroups, count - first);
      LaneGroup groups[kSlabGroups];
      decode_groups(w.type, rows, next, first, slab, groups);
      for (i64 g = 0; g < slab; ++g) add_group(groups[g]);
    }
  }
  if (kOneRow) *sums = only;
}

}  // namespace

void integer_linear(const PackedLinearParams& p, const void* x, const u8* weight, const void*, const void* bias,
                    void* y) {
  const Packed& w = p.weight;
  const i64 count = w.columns / kGroupSize;

  void (*kernel)(const Packed&, const LaneRows&, const u8*, const Group*, i64, Floats*) = nullptr;
  int digits = 1;
  with_dot_extension([&](auto extended) {
    digits = digits_for(multiplied_as(w.type), kShortSums<extended.value>);
    with_qtype(w.type, [&](auto type) {
      constexpr QType kType = multiplied_as(type.value);
      kernel = p.rows == 1 ? multiply_rows<kType, extended.value, true> : multiply_rows<kType, extended.value, false>;
    });
  });

  // x is held as [block of rows][group][row]. A block stays in L2, and is tall enough to share the cost of decoding.
  constexpr i64 kBlockBytes = 3 << 17, kMinHeight = 32, kMaxHeight = 128;
  const i64 per_row = count * digits;
  const i64 tallest = std::clamp<i64>(kBlockBytes / sizeof(Group) / max<i64>(per_row, 1) & -4, kMinHeight, kMaxHeight);
  const i64 height = min(p.rows, round_up(ceil_div(p.rows, ceil_div(p.rows, tallest)), 4));
  const Scratch<Group> groups(p.rows * per_row);
  parallel_for(p.rows, 2 * w.columns, [&](i64 begin, i64 end) {
    const Scratch<float> staging(w.columns);
    for (i64 row = begin; row < end; ++row) {
      const i64 top = row - row % height;
      quantise(read_row<float>(matrix(x, p.x).at(row, 0).data, p.x.dtype, p.x.step, w.columns, staging), count, w.type,
               digits, groups + top * per_row + (row - top) * digits, min(height, p.rows - top) * digits);
    }
  });

  const auto compute = [&](i64 top, i64 rows, i64 column, i64 n, float* sums, i64 pitch) {
    for (i64 j = 0; j < n; j += kWidth) {
      const u8* first = weight + (column + j) * w.stride;
      Floats totals[kMaxHeight];
      kernel(w, lane_rows(first, w.stride, n - j), first + kWidth * w.stride, groups + top * per_row, rows, totals);
      for (i64 row = 0; row < rows; ++row) write(sums + row * pitch + j, totals[row]);
    }
  };
  for_row_blocks(height, compute, {p, nullptr, bias, y});
}

}  // namespace bt::cpu::BT_ISA
