#include "ops/quant/decode_cpu.h"

namespace bt::cpu::BT_ISA {

void dequantize_row(QType type, const u8* row, i64 first, i64 count, float* to) {
  with_qtype(type, [&](auto constant) {
    constexpr QType kType = constant.value;
    const i64 end = first + count;
    for (i64 start = first / block_values(kType) * block_values(kType); start < end; start += block_values(kType)) {
      const u8* block = row + start / block_values(kType) * block_bytes(kType);
      const BlockScales scales = block_scales<kType>(block);
      BT_UNROLL_GROUPS
      for (int g = 0; g < kGroupsOf<kType>; ++g) {
        const i64 at = start + g * kGroupSize;
        if (at + kGroupSize <= first || at >= end) continue;
        for_group_values<kType>(block, scales, g, [&](int i, Vec<float> values) BT_INLINE {
          if (at + i >= first && at + i < end) store(to + (at + i - first), values);
        });
      }
    }
  });
}

void dequantize(const DequantizeParams& p, const u8* blocks, const void* indices, void* out) {
  constexpr i64 kPiece = 1024;
  const i64 width = p.blocks.columns;
  parallel_for(p.count, width, [&](i64 begin, i64 end) {
    alignas(64) float staging[kPiece];
    for (i64 i = begin; i < end; ++i) {
      const u8* row = blocks + (indices ? read_index(indices, p.index_dtype, i) : i) * p.blocks.stride;
      for (i64 first = 0; first < width; first += kPiece) {
        const i64 count = min(kPiece, width - first);
        void* to = advance(out, p.out.dtype, offset(p.out, i) + first);
        dequantize_row(p.blocks.type, row, first, count, p.out.dtype == kF32 ? static_cast<float*>(to) : staging);
        if (p.out.dtype != kF32) write_row(staging, count, to, p.out.dtype);
      }
    }
  });
}

}  // namespace bt::cpu::BT_ISA
