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

// Two products with 8-bit codes may overflow 16 bits. They do not if x's two codes add up to at most 128 in magnitude.
constexpr bool bounds_pairs(QType type, bool short_sums) { return short_sums && format_of(type).top > 127; }

// The step that takes the largest sum of two neighbours to 127, so that it is at most 128 once they are rounded. On
// normal values it is about a quarter coarser than int8_step's.
BT_FN float step_for_pairs(const float* x) {
  Vec<float> largest(0);
  for (int i = 0; i < kGroupSize; i += kWidth) {
    typedef u64 Pairs __attribute__((vector_size(sizeof(Floats))));
    const Floats steps = read<Floats>(x + i) * (1.0f / 127);
    alignas(64) float sums[kWidth];
    write(sums, steps + Floats(Pairs(steps) >> 32));
    largest = max_per_lane(largest, load(sums).abs());
  }
  return max_lanes(largest);
}

void add_sums(QType type, Group& group) {
  const BlockFormat format = format_of(multiplied_as(type));
  const int zero = is_centred(type) ? 0 : format_of(type).zero;
  const int low = sum_of_int8(group.codes, 16), high = sum_of_int8(group.codes + 16, 16);
  const int sums[2] = {format.scales == 2 ? low : low + high, high};
  for (int h = 0; h < 2; ++h) {
    if (format.has_min) {
      group.sum[h] = float(sums[h]);
    } else {
      group.start[h] = -zero * sums[h];
    }
  }
}

// Quantises a row of x, to groups that are `pitch` apart.
void quantise(const float* values, i64 count, QType type, bool by_pairs, Group* to, i64 pitch) {
  for (i64 g = 0; g < count; ++g, values += kGroupSize, to += pitch) {
    to->scale = int8_step(values, kGroupSize);
    if (by_pairs && to->scale > 0) to->scale = max(to->scale, step_for_pairs(values));
    round_to_int8(values, kGroupSize, to->scale, to->codes);
    add_sums(type, *to);
  }
}

// Three digits in base 254 hold a value to 2^-24 of its group's largest, which is how a float32 sum rounds beside that.
constexpr int kDigits = 3;

// Writes a row of x as kDigits rows, each with what the rounding of the one before left. It returns false if that would
// be less exact than float32: where the groups' largest values dwarf the rest, as the weight may be 0 at just those.
bool split_into_digits(const float* values, i64 count, QType type, Group* to) {
  float of_largest = 0;
  Vec<float> of_all(0);
  for (i64 g = 0; g < count; ++g, values += kGroupSize) {
    float step = int8_step(values, kGroupSize), rest[kGroupSize];
    of_largest += (127 * step) * (127 * step);
    for (int i = 0; i < kGroupSize; i += kWidth) of_all = math::fma(load(values + i), load(values + i), of_all);
    const float inverse = step >= std::numeric_limits<float>::min() ? 1 / step : 0;
    for (int i = 0; i < kGroupSize; ++i) rest[i] = values[i] * inverse;
    for (int digit = 0; digit < kDigits; ++digit, ++to, step /= 254) {
      round_to_int8(rest, kGroupSize, 1, to->codes);
      for (int i = 0; i < kGroupSize; ++i) rest[i] = (rest[i] - int8_t(to->codes[i])) * 254;
      to->scale = step;
      add_sums(type, *to);
    }
  }
  const float of_others = sum_lanes(of_all) - of_largest;
  return of_others > 1e-20f && of_others < 1e30f && of_largest <= 16 * of_others;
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
  constexpr int kSteps = 8 / kScales, kRun = kShortSums<kExtended> ? max(32767 / (2 * kTop * 127), 1) : 1;
  const auto for_each_sum = [&](auto&& body) BT_INLINE {
    unrolled<kRows * kSets>([&](auto i) BT_INLINE { body(i, i / kSets, i % kSets); });
  };
  Floats totals[kRows * kSets];
  unrolled<kScales>([&](auto h) BT_INLINE {
    Ints dots[kRows][kSets] = {};
    const auto add_starts = [&]() BT_INLINE {
      if (!kHasMin && !is_centred(kType))
        for_each_sum([&](int, int r, int set) BT_INLINE { dots[r][set] += x[r].start[h]; });
    };
    // An instruction that accumulates starts from them for free. Short sums need the registers first.
    if (!kShortSums<kExtended>) add_starts();
    add_dots<kExtended, kSteps, kRun>(dots, w.codes + h * kSteps, x->codes + 16 * h, sizeof(Group));
    if (kShortSums<kExtended>) add_starts();
    for_each_sum([&](int i, int r, int set) BT_INLINE {
      const Floats dot = to_floats(dots[r][set]);
      totals[i] = h == 0 ? dot * w.scale[h][set] : multiply_add(dot, w.scale[h][set], totals[i]);
      if (kHasMin) totals[i] = multiply_add(w.min[h][set], splat(x[r].sum[h]), totals[i]);
    });
  });
  for_each_sum([&](int i, int r, int) BT_INLINE { sums[i] = multiply_add(totals[i], splat(x[r].scale), sums[i]); });
}

// The same for m rows. It returns the next group of x.
template <QType kType, bool kExtended, int kSets>
BT_FN const Group* add_rows(Factors<kSets>& w, const Group* x, i64 m, Floats* sums) {
  constexpr int kAtOnce = kSets == 1 ? 4 : kRegisters >= 32 ? 6 : 3;
  const Floats* end = sums + m * kSets;
  BT_NOT_UNROLLED
  for (; end - sums >= kAtOnce * kSets; sums += kAtOnce * kSets, x += kAtOnce) {
    // Two sets are read from memory for each tile. The compiler would hoist some, and be short of registers.
    if constexpr (kSets > 1) asm("" : "+m"(w));
    add_products<kType, kExtended, kAtOnce>(w, x, sums);
  }
  BT_NOT_UNROLLED
  for (; sums < end; sums += kSets, ++x) add_products<kType, kExtended, 1>(w, x, sums);
  return x;
}

// The rows of the weight that a kernel takes: up to a vector or two of `count` rows, which are `stride` bytes apart.
struct WeightRows {
  const u8* first;
  i64 stride, count;
  i64 ahead;  // how many bytes past its reads of each row to prefetch
};

// The kernels add the products of m rows of x with those rows to sums[row][vector].
using Kernel = void(const Packed& w, WeightRows from, const Group* x, i64 m, Floats* sums);

// For few rows. A group of one vector of the weight's rows is decoded into registers, and stays there. So do the sums,
// unless kRows, which stands for m, is 0.
template <QType kType, bool kExtended, int kRows>
void from_registers(const Packed& w, WeightRows from, const Group* x, i64 m, Floats* sums) {
  constexpr int kBytes = block_bytes(kType), kGroups = block_groups(kType);
  const LaneRows rows = lane_rows(from.first, from.stride, from.count);
  Floats held[kRows + 1] = {};
  unsigned lane = 0;
  for (i64 start = 0, end = w.columns / block_values(kType) * kBytes; start < end; start += kBytes) {
    i64 next = start + from.ahead;
    if (kGroups > 1) lane = 0;  // which makes it a constant
    for_groups<kType>(rows, start, [&](const LaneGroup& group) BT_INLINE {
      // As many lines as a group takes, for one lane after another.
      unrolled<ceil_div(kWidth * kBytes, 64 * kGroups)>(
          [&](int) BT_INLINE { __builtin_prefetch(rows.row[lane++ % kWidth] + next); });
      next += kBytes / kGroups;
      Factors<1> factors;
      set_factors<kType>(factors, 0, group);
      if constexpr (kRows == 0) {
        x = add_rows<kType, kExtended>(factors, x, m, sums);
      } else {
        add_products<kType, kExtended, kRows>(factors, x, held);
        x += kRows;
      }
    });
  }
  unrolled<kRows>([&](auto row) BT_INLINE { sums[row] = held[row]; });
}

// For many rows, and for the types that are not unrolled. Two vectors are decoded to memory, and share each read of x.
template <QType kType, bool kExtended>
void from_memory(const Packed& w, WeightRows from, const Group* x, i64 m, Floats* sums) {
  const u8* first = from.first;
  const i64 n = from.count, second = min<i64>(kWidth, n - 1);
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

// Up to this many rows, reading the weight takes a good part of the time.
constexpr i64 kStreamedRows = 8;

// Calls use(rows, column, spacing) for a vector of the n rows at a time, whose lane i has row column + i spacing. Each
// lane goes through its own stretch of the matrix: a processor fetches long streams a third faster than short rows.
BT_FN void for_streams(const u8* first, i64 stride, i64 n, auto&& use) {
  const i64 spacing = ceil_div(n, kWidth);
  for (i64 j = 0; j < spacing; ++j)
    use(WeightRows{first + j * stride, spacing * stride, ceil_div(n - j, spacing), 384}, j, spacing);
}

BT_FN void scatter(Floats v, float* to, i64 spacing) {
  for (int lane = 0; lane < kWidth; ++lane) to[lane * spacing] = v[lane];
}

}  // namespace

bool one_row_by_digits(const float* x, const u8* weight, const PackedEpilogue& finish) {
  const Packed& w = finish.p.weight;
  Kernel* kernel = nullptr;
  with_dot_extension([&](auto extended) {
    with_qtype(w.type, [&](auto type) {
      if constexpr (is_unrolled(type.value) && !bounds_pairs(type.value, kShortSums<extended.value>))
        kernel = from_registers<type.value, extended.value, kDigits>;
    });
  });
  const Scratch<Group> groups(kDigits * w.columns / kGroupSize);
  if (!kernel || !split_into_digits(x, w.columns / kGroupSize, w.type, groups)) return false;

  const auto compute = [&](i64, i64, i64 column, i64 n, float* sums, i64) {
    for_streams(weight + column * w.stride, w.stride, n, [&](WeightRows from, i64 j, i64 spacing) {
      Floats totals[kDigits];
      kernel(w, from, groups, kDigits, totals);
      scatter(totals[0] + (totals[1] + totals[2]), sums + j, spacing);
    });
  };
  for_row_blocks(1, compute, finish);
  return true;
}

void integer_linear(const PackedLinearParams& p, const void* x, const u8* weight, const void*, const void* bias,
                    void* y) {
  const Packed& w = p.weight;
  const i64 count = w.columns / kGroupSize;

  Kernel* kernel = nullptr;
  bool by_pairs = false;
  int sets = 2;
  with_dot_extension([&](auto extended) {
    by_pairs = bounds_pairs(multiplied_as(w.type), kShortSums<extended.value>);
    with_qtype(w.type, [&](auto type) {
      constexpr QType kType = multiplied_as(type.value);
      if constexpr (has_many_row_kernel(kType)) kernel = from_memory<kType, extended.value>;
      if constexpr (is_unrolled(type.value)) {
        if (kernel && p.rows >= kManyRows) return;
        kernel = p.rows == 1 ? from_registers<kType, extended.value, 1> : from_registers<kType, extended.value, 0>;
        sets = 1;
      }
    });
  });

  // x is held as [block of rows][group][row]. A block stays in L2, is tall enough to share the cost of decoding, and is
  // whole register tiles.
  constexpr i64 kBlockBytes = 3 << 17, kMultiple = 12, kMinHeight = 48, kMaxHeight = 144;
  const i64 tallest = std::clamp<i64>(kBlockBytes / sizeof(Group) / max<i64>(count, 1), kMinHeight, kMaxHeight);
  const i64 height = min(p.rows, round_up(ceil_div(p.rows, ceil_div(p.rows, tallest)), kMultiple));
  const Scratch<Group> groups(p.rows * count);
  parallel_for(p.rows, 2 * w.columns, [&](i64 begin, i64 end) {
    const Scratch<float> staging(w.columns);
    for (i64 row = begin; row < end; ++row) {
      const i64 top = row - row % height;
      quantise(read_row<float>(matrix(x, p.x).at(row, 0).data, p.x.dtype, p.x.step, w.columns, staging), count, w.type,
               by_pairs, groups + top * count + (row - top), min(height, p.rows - top));
    }
  });

  const auto compute = [&](i64 top, i64 rows, i64 column, i64 n, float* sums, i64 pitch) {
    Floats totals[2 * kMaxHeight];
    const auto multiply = [&](WeightRows from) {
      std::fill_n(totals, rows * sets, Floats{});
      kernel(w, from, groups + top * count, rows, totals);
    };
    if (sets == 1 && p.rows <= kStreamedRows) {
      return for_streams(weight + column * w.stride, w.stride, n, [&](WeightRows from, i64 j, i64 spacing) {
        multiply(from);
        for (i64 row = 0; row < rows; ++row) scatter(totals[row], sums + row * pitch + j, spacing);
      });
    }
    for (i64 j = 0; j < n; j += sets * kWidth) {
      multiply({weight + (column + j) * w.stride, w.stride, n - j, kWidth * w.stride});
      for (i64 row = 0; row < rows; ++row) {
        for (int set = 0; set < sets; ++set) write(sums + row * pitch + j + set * kWidth, totals[row * sets + set]);
      }
    }
  };
  for_row_blocks(height, compute, {p, nullptr, bias, y});
}

}  // namespace bt::cpu::BT_ISA
