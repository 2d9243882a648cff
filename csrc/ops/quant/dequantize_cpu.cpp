#include "ops/quant/decode_cpu.h"

namespace bt::cpu::BT_ISA {
namespace {

template <QType kType>
__attribute__((noinline)) void decode_blocks(const LaneRows& given, const u8* next, i64 first, i64 count,
                                             LaneGroup* to) {
  constexpr BlockFormat kFormat = format_of(kType);
  const LaneRows rows = given;
  for (i64 block = first / kFormat.groups; block < (first + count) / kFormat.groups; ++block) {
    if (next) prefetch_rows_after<kFormat.bytes>(next, block * kFormat.bytes);
    for_groups<kType>(rows, block * kFormat.bytes, [&](const LaneGroup& group) BT_INLINE {
      unrolled<8>([&](int i) BT_INLINE { to->codes[i] = group.codes[i]; });
      unrolled<2>([&](int h) BT_INLINE {
        to->scale[h] = group.scale[h];
        to->min[h] = group.min[h];
      });
      ++to;
    });
  }
}

}  // namespace

void decode_groups(QType type, const LaneRows& rows, const u8* next, i64 first, i64 count, LaneGroup* to) {
  with_qtype(type, [&](auto constant) { decode_blocks<constant.value>(rows, next, first, count, to); });
}

void dequantize_rows(QType type, const LaneRows& rows, i64 n, i64 first, i64 count, const Panels& to) {
  const BlockFormat format = format_of(type);
  const i64 begin = first / kGroupSize, end = begin + count / kGroupSize;
  i64 panel = 0, column = 0;
  for (i64 start = begin - begin % format.groups; start < end; start += kSlabGroups) {
    LaneGroup slab[kSlabGroups];
    decode_groups(type, rows, nullptr, start, min<i64>(kSlabGroups, round_up(end - start, format.groups)), slab);
    LaneGroup* groups = slab + max<i64>(begin - start, 0);
    const i64 wanted = min(start + kSlabGroups, end) - max(start, begin);

    // Transposed back, vector i of a half has its 16 codes of rows i, i + 4, and so on.
    i64 places[kSlabGroups][kGroupSize / kWidth];
    for (i64 g = 0; g < wanted; ++g) {
      for (int h = 0; h < 2; ++h) transpose_words(groups[g].codes + 4 * h, groups[g].codes + 4 * h);
      for (Words& codes : groups[g].codes) codes = Words(Bytes(codes) - u8(format.zero));
      for (i64& place : places[g]) {
        place = panel * to.spacing + column;
        column = column + kWidth < to.width ? column + kWidth : 0;
        panel += column == 0;
      }
    }
    for (i64 row = 0; row < n; ++row) {
      float* values = to.data + row * to.pitch;
      for (i64 g = 0; g < wanted; ++g) {
        const int8_t* codes = reinterpret_cast<const int8_t*>(groups[g].codes + row % 4) + row / 4 * 16;
        unrolled<2>([&](int h) BT_INLINE {
          const Vec<float> scale(groups[g].scale[h][row]), group_min(groups[g].min[h][row]);
          unrolled<16 / kWidth>([&](int i) BT_INLINE {
            const Vec<float> centred = load(codes + 4 * h * sizeof(Words) + i * kWidth);
            store(values + places[g][h * 16 / kWidth + i], math::fma(centred, scale, group_min));
          });
        });
      }
    }
  }
}

void dequantize(const DequantizeParams& p, const u8* blocks, const void* indices, void* out) {
  const i64 width = p.blocks.columns;
  parallel_for(ceil_div(p.count, kWidth), kWidth * width, [&](i64 begin, i64 end) {
    const Scratch<float> staging(kWidth * kSlabValues);
    for (i64 top = begin * kWidth; top < min(end * kWidth, p.count); top += kWidth) {
      const i64 n = min<i64>(kWidth, p.count - top);
      LaneRows rows;
      for (int lane = 0; lane < kWidth; ++lane) {
        const i64 i = top + min<i64>(lane, n - 1);
        rows.row[lane] = blocks + (indices ? read_index(indices, p.index_dtype, i) : i) * p.blocks.stride;
      }
      if (p.out.dtype == kF32) {
        dequantize_rows(p.blocks.type, rows, n, 0, width, {static_cast<float*>(out) + top * width, width, width, 0});
        continue;
      }
      for (i64 first = 0; first < width; first += kSlabValues) {
        const i64 count = min<i64>(kSlabValues, width - first);
        dequantize_rows(p.blocks.type, rows, n, first, count, {staging, kSlabValues, kSlabValues, 0});
        for (i64 i = 0; i < n; ++i)
          write_row(staging + i * kSlabValues, count, advance(out, p.out.dtype, offset(p.out, top + i) + first),
                    p.out.dtype);
      }
    }
  });
}

}  // namespace bt::cpu::BT_ISA
