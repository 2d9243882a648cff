// Products of an int8 weight with x quantised to int8, with one scale for each row. They are summed in integers.
#include "ops/quant/integer_cpu.h"

namespace bt::cpu::BT_ISA {
namespace {

// Unsigned products take w + 128, and x's sum times this is added to correct for that.
constexpr int kZero = kSignedDots ? 0 : 128;

// A sum over this many values fits in 32 bits.
constexpr i64 kSlab = 32768;

// Where two products are added in 16 bits, two neighbours of x must not add up to more than 128 in magnitude. Few do.
// The second of such a pair is taken out of x and multiplied apart.
struct Remainder {
  int word;  // of the slab
  u8 codes[4];
};

// A slab of a row of x.
struct Row {
  const Remainder *remainders, *end;
  int start;
  float scale;
};

Remainder* take_remainders(u8* codes, i64 count, Remainder* to) {
  u8 overflows[kSlab / 2];
  for (i64 i = 0; i < count / 2; ++i) {
    const short pair = read<short>(codes + 2 * i);
    overflows[i] = u16(int8_t(pair) + (pair >> 8) + 128) > 256;
  }
  for (i64 first = 0; first < count / 2; first += 8) {
    for (u64 marks = read<u64>(overflows + first); marks; ++to) {
      const int word = __builtin_ctzll(marks) / 16;
      marks &= ~(u64(0xffff) << 16 * word);
      u8* four = codes + 2 * first + 4 * word;
      *to = {int(first / 2 + word), {0, four[1], 0, four[3]}};
      four[1] = four[3] = 0;
    }
  }
  return to;
}

using PanelWord = Words[2];

// Words of `depth` values of n rows, padded to whole groups.
void pack_panel(const u8* first, i64 stride, i64 n, i64 depth, PanelWord* to) {
  for (int v = 0; v < 2; ++v) {
    const i64 top = min<i64>(v * kWidth, n - 1);
    const LaneRows rows = lane_rows(first + top * stride, stride, n - top);
    const auto put = [&](const LaneRows& from, i64 at, i64 k) BT_INLINE {
      Words words[4];
      gather_four_words(from, at, words);
      unrolled<4>([&](int i) BT_INLINE { to[k / 4 + i][v] = words[i] ^ kZero * 0x01010101u; });
    };
    i64 k = 0;
    for (; k + 16 <= depth; k += 16) {
      prefetch_rows_after<16>(first + (kPanelColumns + top) * stride, k);
      put(rows, k, k);
    }
    for (; k < round_up(depth, kGroupSize); k += 16) {
      u8 padded[kWidth][16] = {};
      for (int i = 0; i < kWidth && k < depth; ++i) std::memcpy(padded[i], rows.row[i] + k, depth - k);
      put(lane_rows(padded[0], 16, kWidth), 0, k);
    }
  }
}

// The register tile is this many rows by a panel.
constexpr int kRowsAtOnce = kRegisters >= 32 ? 8 : kRegisters >= 16 ? 5 : 1;

template <bool kExtended, int kRows>
__attribute__((noinline)) void multiply_tile(const PanelWord* panel, i64 words, const u8* x, i64 x_pitch,
                                             const Row* rows, float* sums, i64 pitch, bool accumulate) {
  constexpr int kSteps = kSignedDots ? 4 : 1;
  Ints dots[kRows][2];
  unrolled<2 * kRows>([&](auto i) BT_INLINE { dots[i / 2][i % 2] = Ints{} + rows[i / 2].start; });
  BT_NOT_UNROLLED
  for (i64 k = 0; k < words; k += kSteps) add_dots<kExtended, kSteps, 1>(dots, panel + k, x + 4 * k, x_pitch);
  unrolled<kRows>([&](auto r) BT_INLINE {
    Ints two[1][2] = {{dots[r][0], dots[r][1]}};
    for (const Remainder* rest = rows[r].remainders; kShortSums<kExtended> && rest < rows[r].end; ++rest)
      add_dots<kExtended, 1, 1>(two, panel + rest->word, rest->codes, 0);
    unrolled<2>([&](int v) BT_INLINE {
      float* to = sums + r * pitch + v * kWidth;
      write(to, multiply_add(to_floats(two[0][v]), splat(rows[r].scale), accumulate ? read<Floats>(to) : Floats{}));
    });
  });
}

template <bool kExtended>
void run(const PackedLinearParams& p, const Block& x, const u8* weight, const PackedEpilogue& finish) {
  const Packed& w = p.weight;
  const i64 padded = round_up(w.columns, kGroupSize), slabs = max<i64>(ceil_div(padded, kSlab), 1);
  const i64 x_pitch = padded + 64;
  const Scratch<u8> codes(p.rows * x_pitch);
  const Scratch<Remainder> remainders(kShortSums<kExtended> ? p.rows * padded / 4 : 0);
  const Scratch<Row> rows(slabs * p.rows);
  parallel_for(p.rows, 2 * w.columns, [&](i64 begin, i64 end) {
    const Scratch<float> staging(padded);
    fill<float>(staging, padded, 0);
    Remainder* next = kShortSums<kExtended> ? remainders + begin * padded / 4 : nullptr;
    for (i64 row = begin; row < end; ++row) {
      const float* values = read_row<float>(x.at(row, 0).data, x.dtype, x.step, w.columns, staging);
      if (values != staging && padded > w.columns) values = std::copy_n(values, w.columns, staging.get()) - w.columns;
      const float scale = int8_step(values, padded);
      for (i64 slab = 0; slab < slabs; ++slab) {
        const i64 first = slab * kSlab, depth = min(kSlab, padded - first);
        u8* to = codes + row * x_pitch + first;
        round_to_int8(values + first, depth, scale, to);
        const int sum = sum_of_int8(to, int(depth));
        const Remainder* own = next;
        if (kShortSums<kExtended>) next = take_remainders(to, depth, next);
        rows[slab * p.rows + row] = {own, next, -kZero * sum, scale};
      }
    }
  });

  constexpr i64 kBlockBytes = 1 << 18, kMinHeight = 64, kMaxHeight = 256;
  const i64 tallest = std::clamp<i64>(kBlockBytes / x_pitch, kMinHeight, kMaxHeight);
  const auto compute = [&](i64 top, i64 m, i64 column, i64 n, float* sums, i64 pitch) {
    const Scratch<PanelWord> panel(min(padded, kSlab) / 4);
    const i64 height = ceil_div(m, ceil_div(m, kRowsAtOnce));
    for (i64 j = 0; j < n; j += kPanelColumns) {
      for (i64 slab = 0; slab < slabs; ++slab) {
        const i64 first = slab * kSlab, depth = min(kSlab, w.columns - first);
        pack_panel(weight + (column + j) * w.stride + first, w.stride, n - j, depth, panel);
        for (i64 i = 0; i < m; i += height) {
          with_constant<kRowsAtOnce>(min(height, m - i), [&](auto count) {
            multiply_tile<kExtended, count>(panel, round_up(depth, 16) / 4, codes + (top + i) * x_pitch + first,
                                            x_pitch, rows + slab * p.rows + top + i, sums + i * pitch + j, pitch,
                                            slab > 0);
          });
        }
      }
    }
  };
  for_row_blocks(ceil_div(p.rows, ceil_div(p.rows, tallest)), compute, finish);
}

}  // namespace

void int8_linear(const PackedLinearParams& p, const void* x, const u8* weight, const void* scales, const void* bias,
                 void* y) {
  with_dot_extension([&](auto extended) { run<extended.value>(p, matrix(x, p.x), weight, {p, scales, bias, y}); });
}

}  // namespace bt::cpu::BT_ISA
