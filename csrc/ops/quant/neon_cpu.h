// One row against a packed weight on Arm, where a group takes two registers.
#pragma once
#include "ops/quant/integer_cpu.h"

#if defined(BT_NEON)
namespace bt::cpu::BT_ISA {

// One row of x against n rows of the weight. Lanes run along the depth.
template <QType kType, bool kExtended>
void integer_dots(const Group* x, const u8* weight, const Packed& w, i64 n, float* out) {
  constexpr int kGroups = block_groups(kType), kParts = kType == kQ6_K ? 2 : 1;
  for_four_streams(weight, w.stride, n, [&](const u8* const* rows, i64 column, i64 spacing) {
    Vec<float> sums[4] = {0.0f, 0.0f, 0.0f, 0.0f};
    const Group* groups = x;
    for (i64 at = 0, end = w.columns / block_values(kType) * block_bytes(kType); at < end;
         at += block_bytes(kType), groups += kGroups) {
      BlockScales scales[4];
      BT_UNROLLED
      for (int j = 0; j < 4; ++j) {
        prefetch_block<kType>(rows[j] + at);
        scales[j] = block_scales<kType>(rows[j] + at);
      }
      _Pragma("GCC unroll 2") for (int g = 0; g < kGroups; ++g) {
        const Group& group = groups[g];
        const Codes values = read<Codes>(group.codes);
        BT_UNROLLED
        for (int j = 0; j < 4; ++j) {
          const Codes codes = group_codes<kType>(rows[j] + at, g);
          BT_UNROLLED
          for (int part = 0; part < kParts; ++part) {
            Ints dot[1] = {Ints{kZeroToCorrect<kType> ? group.start[part] : 0}};
            add_products<kType, kExtended, 2 / kParts>(dot, [&](int i, int) BT_INLINE {
              return i + part ? std::pair{Ints(codes.high), Ints(values.high)}
                              : std::pair{Ints(codes.low), Ints(values.low)};
            });
            sums[j] = vfmaq_n_f32(sums[j], vcvtq_f32_s32(dot[0]), scale_of<kType>(scales[j], g, part) * group.scale);
          }
          // A quarter in each lane.
          if (has_min(kType)) sums[j] = vfmaq_n_f32(sums[j], vdupq_n_f32(group.sum / 4), scales[j].min[g]);
        }
      }
    }
    float totals[4];
    sum_lanes4(sums, totals);
    for (int j = 0; j < 4; ++j) out[column + j * spacing] = totals[j];
  });
}

}  // namespace bt::cpu::BT_ISA
#endif
