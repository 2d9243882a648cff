// Reading blocks on the CPU. Each lane has its own row of the weight, so the scales of all lanes are decoded at once,
// and a product sums nothing across lanes.
#pragma once
#include "cpu/gemm.h"
#include "ops/quant/decoder.h"
#include "ops/quant/quant.h"
#include "ops/quant/words_cpu.h"

namespace bt::cpu::BT_ISA {

// Whether a type's decoder is unrolled into its own kernels.
constexpr bool is_unrolled([[maybe_unused]] QType type) {
#if defined(BT_X86_VECTORS) || defined(BT_NEON)
  return is_tuned(type);
#else
  return false;
#endif
}

// Calls body(integral_constant<type>) for a GGUF type up to kLast.
template <QType kLast = QType(kInt8 - 1), typename Body>
BT_FN void with_qtype(QType type, Body&& body) {
  with_constant<kLast + 1>(type + 1, [&](auto n) { body(std::integral_constant<QType, QType(n.value - 1)>{}); });
}

struct LaneArithmetic {
  using Word = Words;
  using Real = Floats;

  static BT_FN Floats from_int(Words v) { return to_floats(Ints(v)); }
  static BT_FN Floats from_half(Words v) { return halves_to_floats(v); }
  static BT_FN Floats from_bits(Words v) { return Floats(v); }
  static BT_FN Words look_up(Levels levels, Words v) { return look_up_bytes(levels.word, v); }

  static BT_FN Words entry(const u16* book, Words indices) {
    return words_from([&](int i) BT_INLINE { return book[indices[i]]; });
  }
};

// The decoder's source: a block of each row, transposed.
template <QType kType>
class LaneBlocks {
 public:
  using Arithmetic = LaneArithmetic;

  BT_FN LaneBlocks(const LaneRows& rows, i64 start) {
    constexpr int kFirst = (kFormat.codes_at + kPadding) / 4, kQuads = (kFormat.bytes - kFormat.codes_at) / 16;
    unrolled<kWords>([&](auto i) BT_INLINE {
      constexpr int kAt = 4 * i - kPadding, kExcess = kAt + 4 - kFormat.bytes;
      if constexpr (i >= kFirst && i < kFirst + 4 * kQuads) {
        if constexpr ((i - kFirst) % 4 == 0) gather_four_words(rows, start + kAt, words_ + i);
      } else if constexpr (kFirst == 2 && i < 2) {
        if constexpr (i == 0) gather_header(rows, start);
      } else if constexpr (kAt < 0) {
        words_[i] = gather_words(rows, start) << -8 * kAt;
      } else if constexpr (kExcess > 0) {
        words_[i] = gather_words(rows, start + kAt - kExcess) >> 8 * kExcess;
      } else {
        words_[i] = gather_words(rows, start + kAt);
      }
    });
  }

  // Shifted down, for an `at` within a word.
  static BT_FN Words word(const LaneBlocks& s, int at) {
    return s.words_[(at + kPadding) / 4] >> (at + kPadding) % 4 * 8;
  }
  static BT_FN Words two_bytes(const LaneBlocks& s, int at) { return word(s, at) & 0xffffu; }
  static BT_FN Words byte(const LaneBlocks& s, int at) { return word(s, at) & 0xffu; }

 private:
  // The block starts this many bytes into words_, so that its codes start a word.
  static constexpr BlockFormat kFormat = format_of(kType);
  static constexpr int kPadding = -kFormat.codes_at & 3, kWords = ceil_div(kPadding + kFormat.bytes, 4);

  // Two words cost less as half of four than one by one.
  BT_FN void gather_header(const LaneRows& rows, i64 start) {
    Words four[4];
    gather_four_words(rows, start, four);
    words_[0] = four[0] << 8 * kPadding;
    words_[1] = four[1] << 8 * kPadding;
    if constexpr (kPadding > 0) words_[1] |= four[0] >> (32 - 8 * kPadding);
  }

  Words words_[kWords];
};

// A group of each row. The scale and the min are those of each half.
struct LaneGroup {
  Words codes[8];
  Floats scale[2], min[2];
};

// With the sanitizers' checks, eight unrolled groups take many minutes to compile.
#if defined(BT_SANITIZE)
inline constexpr bool kUnrollsGroups = false;
#else
inline constexpr bool kUnrollsGroups = true;
#endif

// Calls use(group) for each group of the blocks at byte `start`.
template <QType kType, typename Use>
BT_FN void for_groups(const LaneRows& rows, i64 start, Use&& use) {
  using D = Decoder<kType, LaneBlocks<kType>>;
  const LaneBlocks<kType> blocks(rows, start);
  const auto decode = [&](int g) BT_INLINE {
    LaneGroup group;
    unrolled<8>([&](int i) BT_INLINE { group.codes[i] = D::codes(blocks, g, i); });
    unrolled<2>([&](int h) BT_INLINE {
      group.scale[h] = h < format_of(kType).scales ? D::scale(blocks, g, h) : group.scale[0];
      group.min[h] = h < format_of(kType).scales ? D::min(blocks, g, h) : group.min[0];
    });
    use(group);
  };
  constexpr int kGroups = block_groups(kType);
  if constexpr (is_unrolled(kType) && kUnrollsGroups) {
    unrolled<kGroups>(decode);
  } else {
    BT_NOT_UNROLLED
    for (int g = 0; g < kGroups; ++g) decode(g);
  }
}

// A kernel that goes through kWidth rows side by side calls this for each stretch of kBytes, to prefetch as much of the
// rows after them, which begin at `next`, in the order of memory.
template <int kBytes>
BT_FN void prefetch_rows_after(const u8* next, i64 start) {
  unrolled<ceil_div(kWidth * kBytes, 64)>([&](int i)
                                              BT_INLINE { __builtin_prefetch(next + kWidth * start + 64 * i, 0, 2); });
}

// So many groups are whole blocks of every type.
inline constexpr int kSlabGroups = 8, kSlabValues = kSlabGroups * kGroupSize;

// Groups first to first + count - 1, which are whole blocks. `next` is as for prefetch_rows_after, or null.
void decode_groups(QType type, const LaneRows& rows, const u8* next, i64 first, i64 count, LaneGroup* to);

// Where expanded values go: panels of `width` columns, a multiple of kWidth, that start `spacing` apart.
struct Panels {
  float* data;
  i64 pitch, width, spacing;
};

// `count` values, from value `first` on, of the first n rows. Both are whole groups.
void dequantize_rows(QType type, const LaneRows& rows, i64 n, i64 first, i64 count, const Panels& to);

// What is left after a product: an int8 weight's scales, the bias, and the rounding.
struct PackedEpilogue {
  const PackedLinearParams& p;
  const void *scales, *bias;
  void* y;

  void operator()(i64 row, i64 column, i64 n, float* sums) const;
};

// Shares a product among the threads, in blocks of `height` rows of x. compute(top, rows, column, n, sums, pitch) fills
// the sums of n columns, rounded up to kPanelColumns.
inline constexpr i64 kPanelColumns = 2 * kWidth;
void for_row_blocks(i64 height, c10::function_ref<void(i64, i64, i64, i64, float*, i64)> compute,
                    const PackedEpilogue& finish);

// The exact product of one row, in integers, which takes half the instructions that floats do. It returns false, with
// nothing written, for a type or values that it does not suit.
bool one_row_by_digits(const float* x, const u8* weight, const PackedEpilogue& finish);

}  // namespace bt::cpu::BT_ISA
