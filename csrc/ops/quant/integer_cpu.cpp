// Products of GGUF blocks with x quantised to int8, once per call, in groups of 32 with float32 scales. A group of the
// weight is decoded once, and meets the rows of x one after another, so each row costs the same.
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
constexpr QType multiplied_as(QType type) {
  return is_unrolled(type) ? type : format_of(type).has_min ? kQ2_K : kIQ2_XS;
}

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

// A group of kSets vectors of the weight's rows.
template <int kSets>
struct Factors {
  Words codes[8][kSets];
  Floats scale[2][kSets], min[2][kSets];
};

template <QType kType, int kSets>
BT_FN void set_factors(Factors<kSets>& to, int set, const LaneGroup& group) {
  unrolled<8>([&](auto i) BT_INLINE { to.codes[i][set] = group.codes[i] ^ (is_centred(kType) ? 0x80808080u : 0); });
  unrolled<2>([&](auto h) BT_INLINE {
    to.scale[h][set] = group.scale[h];
    to.min[h][set] = group.min[h];
  });
}

// Adds to sums[r][set] the product of a group of the weight with that of row r of x.
template <QType kType, bool kExtended, int kRows, int kSets>
BT_FN void add_products(const Factors<kSets>& w, const Group* x, Floats* sums) {
  constexpr int kScales = format_of(kType).scales, kTop = format_of(kType).top;
  constexpr bool kHasMin = format_of(kType).has_min;
  constexpr int kDigits = digits_for(kType, kShortSums<kExtended>), kSteps = 8 / kScales;
  constexpr int kRun = kShortSums<kExtended> ? 32767 / (2 * kTop * (kDigits == 2 ? 8 : 127)) : 1;
  const auto for_each_sum = [&](auto&& body) BT_INLINE {
    unrolled<kRows * kSets>([&](auto i) BT_INLINE { body(i, i / kSets * kDigits, i % kSets); });
  };
  Floats totals[kRows * kSets];
  unrolled<kScales>([&](auto h) BT_INLINE {
    Ints dots[kRows * kDigits][kSets] = {};
    const auto add_starts = [&]() BT_INLINE {
      if (!kHasMin && !is_centred(kType))
        for_each_sum([&](int, int r, int set) BT_INLINE { dots[r][set] += x[r].start[h]; });
    };
    // An instruction that accumulates starts from them for free. Short sums need the registers first.
    if (!kShortSums<kExtended>) add_starts();
    add_dots<kExtended, kSteps, kRun>(dots, w.codes + h * kSteps, x->codes + 16 * h, sizeof(Group));
    if (kShortSums<kExtended>) add_starts();
    for_each_sum([&](int i, int r, int set) BT_INLINE {
      const Floats dot = to_floats(kDigits == 1 ? dots[r][set] : dots[r][set] + dots[r + kDigits - 1][set] * 16);
      totals[i] = h == 0 ? dot * w.scale[h][set] : multiply_add(dot, w.scale[h][set], totals[i]);
      if (kHasMin) totals[i] = multiply_add(w.min[h][set], splat(x[r].sum[h]), totals[i]);
    });
  });
  for_each_sum([&](int i, int r, int) BT_INLINE { sums[i] = multiply_add(totals[i], splat(x[r].scale), sums[i]); });
}

// The same for m rows. It returns the next group of x.
template <QType kType, bool kExtended, int kSets>
BT_FN const Group* add_rows(Factors<kSets>& w, const Group* x, i64 m, Floats* sums) {
  constexpr int kDigits = digits_for(kType, kShortSums<kExtended>);
  constexpr int kAtOnce = (kSets == 1 ? 4 : kRegisters >= 32 ? 6 : 3) / kDigits;
  const Floats* end = sums + m * kSets;
  BT_NOT_UNROLLED
  for (; end - sums >= kAtOnce * kSets; sums += kAtOnce * kSets, x += kAtOnce * kDigits) {
    // Two sets are read from memory for each tile. The compiler would hoist some, and be short of registers.
    if constexpr (kSets > 1) asm("" : "+m"(w));
    add_products<kType, kExtended, kAtOnce>(w, x, sums);
  }
  BT_NOT_UNROLLED
  for (; sums < end; sums += kSets, x += kDigits) add_products<kType, kExtended, 1>(w, x, sums);
  return x;
}

// The kernels add the products of m rows of x with up to n rows of the weight, from `first` on, to sums[row][vector].
using Kernel = void(const Packed& w, const u8* first, i64 n, const Group* x, i64 m, Floats* sums);

// For few rows. A group of one vector of the weight's rows is decoded into registers, and stays there.
template <QType kType, bool kExtended, bool kOneRow>
void from_registers(const Packed& w, const u8* first, i64 n, const Group* x, i64 m, Floats* sums) {
  constexpr int kBytes = block_bytes(kType);
  const LaneRows rows = lane_rows(first, w.stride, n);
  const u8* next = first + kWidth * w.stride;
  Floats only = {};
  for (i64 start = 0, end = w.columns / block_values(kType) * kBytes; start < end; start += kBytes) {
    prefetch_rows_after<kBytes>(next, start);
    for_groups<kType>(rows, start, [&](const LaneGroup& group) BT_INLINE {
      Factors<1> factors;
      set_factors<kType>(factors, 0, group);
      x = add_rows<kType, kExtended>(factors, x, kOneRow ? 1 : m, kOneRow ? &only : sums);
    });
  }
  if (kOneRow) *sums = only;
}

// For many rows, and for the types that are not unrolled. Two vectors are decoded to memory, and share each read of x.
template <QType kType, bool kExtended>
void from_memory(const Packed& w, const u8* first, i64 n, const Group* x, i64 m, Floats* sums) {
  const i64 second = min<i64>(kWidth, n - 1);
  const LaneRows rows[2] = {lane_rows(first, w.stride, n), lane_rows(first + second * w.stride, w.stride, n - second)};
  for (i64 start = 0, count = w.columns / kGroupSize; start < count; start += kSlabGroups) {
    const i64 slab = min<i64>(kSlabGroups, count - start);
    LaneGroup groups[2][kSlabGroups];
    for (int set = 0; set < 2; ++set)
      decode_groups(w.type, rows[set], first + (2 + set) * kWidth * w.stride, start, slab, groups[set]);
    for (i64 g = 0; g < slab; ++g) {
      Factors<2> factors;
      for (int set = 0; set < 2; ++set) set_factors<kType>(factors, set, groups[set][g]);
      x = add_rows<kType, kExtended>(factors, x, m, sums);
    }
  }
}

// From this many rows on, the second kernel is the faster. With 16 registers it is so only for two scales in a group.
constexpr i64 kManyRows = 32;
constexpr bool has_many_row_kernel(QType type) { return kRegisters >= 32 || format_of(type).scales == 2; }

}  // namespace

void integer_linear(const PackedLinearParams& p, const void* x, const u8* weight, const void*, const void* bias,
                    void* y) {
  const Packed& w = p.weight;
  const i64 count = w.columns / kGroupSize;

  Kernel* kernel = nullptr;
  int digits = 1, sets = 2;
  with_dot_extension([&](auto extended) {
    digits = digits_for(multiplied_as(w.type), kShortSums<extended.value>);
    with_qtype(w.type, [&](auto type) {
      constexpr QType kType = multiplied_as(type.value);
      if constexpr (has_many_row_kernel(kType)) kernel = from_memory<kType, extended.value>;
      if constexpr (is_unrolled(type.value)) {
        if (kernel && p.rows >= kManyRows) return;
        kernel =
            p.rows == 1 ? from_registers<kType, extended.value, true> : from_registers<kType, extended.value, false>;
        sets = 1;
      }
    });
  });

  // x is held as [block of rows][group][row]. A block stays in L2, is tall enough to share the cost of decoding, and is
  // whole register tiles.
  constexpr i64 kBlockBytes = 3 << 17, kMultiple = 12, kMinHeight = 48, kMaxHeight = 144;
  const i64 per_row = count * digits;
  const i64 tallest = std::clamp<i64>(kBlockBytes / sizeof(Group) / max<i64>(per_row, 1), kMinHeight, kMaxHeight);
  const i64 height = min(p.rows, round_up(ceil_div(p.rows, ceil_div(p.rows, tallest)), kMultiple));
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
    for (i64 j = 0; j < n; j += sets * kWidth) {
      Floats totals[2 * kMaxHeight];
      std::fill_n(totals, rows * sets, Floats{});
      kernel(w, weight + (column + j) * w.stride, n - j, groups + top * per_row, rows, totals);
      for (i64 row = 0; row < rows; ++row) {
        for (int set = 0; set < sets; ++set) write(sums + row * pitch + j + set * kWidth, totals[row * sets + set]);
      }
    }
  };
  for_row_blocks(height, compute, {p, nullptr, bias, y});
}

}  // namespace bt::cpu::BT_ISA
