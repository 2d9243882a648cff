// Quantising and dequantising.
#pragma once
#include "gpu/rows.h"
#include "ops/quant/decode.h"
#include "ops/quant/encode.h"
#include "ops/quant/quant.h"

namespace bt {
namespace gpu {

struct Dequantize {
  typedef DequantizeParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = kFlatThreads;

  static BT_FN void run(Place at, BT_SHARED Shared&, BT_CONSTANT Params& p, BT_GLOBAL const u8* blocks,
                        BT_GLOBAL const void* indices, BT_GLOBAL void* out) {
    const Cell cell = flat_cell(at, p.blocks.columns);
    if (cell.row >= p.count) return;
    const i64 row = p.index_dtype == kAbsent ? cell.row : read_index(indices, p.index_dtype, cell.row);
    if (row < 0 || row >= p.blocks.rows) {
      if (cell.column == 0) report(at, "brotensor::gguf_embedding: indices must name rows of the table, got ", row);
      return;
    }
    store(out, span(p.out, offset(p.out, cell.row), cell.column, p.blocks.columns),
          dequantize_pack_of<true>(p.blocks.type, blocks + row * p.blocks.stride, cell.column));
  }
};

// A thread searches one group, in registers. The block's threads then write its bytes side by side.
struct QuantizeBlocks {
  typedef QuantizeParams Params;
  BT_CONST int kThreads = 128;
  struct Shared {
    Fit<float> fits[kThreads];
    CodedGroup groups[kThreads];
  };

  static BT_FN i64 groups(BT_CONSTANT Params& p) { return p.packed.rows * (p.packed.columns / kGroupSize); }

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* weight,
                        BT_GLOBAL u8* packed) {
    const QType type = p.packed.type;
    const int per_block = block_groups(type), bytes = block_bytes(type);
    const i64 first = at.block * kThreads;
    i64 row = min(first + at.rank, groups(p) - 1);
    const i64 column = pop_index(row, p.packed.columns / kGroupSize) * kGroupSize;
    float x[kGroupSize];
    BT_UNROLL
    for (int n = 0; n < kGroupSize; n += kPack) {
      const Pack pack = load(weight, span(p.weight, offset(p.weight, row), column + n, p.packed.columns));
      BT_UNROLL
      for (int i = 0; i < kPack; ++i) x[n + i] = pack.v[i];
    }
    const Fit<float> fit = fit_group(type, x);
    BT_UNROLL
    for (int h = 0; h < 2; ++h) {
      shared.fits[at.rank].scale[h] = fit.scale[h];
      shared.fits[at.rank].min[h] = fit.min[h];
    }
    barrier();
    const int g = at.rank % per_block;
    code_group(type, x, shared.fits + (at.rank - g), g, shared.groups[at.rank]);
    barrier();
    BT_GLOBAL u8* to = packed + first / per_block * bytes;
    const int total = int(min(groups(p) - first, i64(kThreads))) / per_block * bytes;
    for (int i = at.rank; i < total; i += kThreads) {
      touch(to + i, 1);
      to[i] = u8(block_byte(type, shared.groups + i / bytes * per_block, i % bytes));
    }
  }
};

struct QuantizeInt8 {
  typedef QuantizeParams Params;
  typedef RowShared Shared;
  BT_CONST int kThreads = kRowThreads;

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* weight,
                        BT_GLOBAL u8* packed, BT_GLOBAL float* scales) {
    const Row row = row_of(at, p.packed.rows, p.packed.columns);
    float absmax = 0.0f;
    for (i64 column = row.first; column < row.width; column += row.jump) {
      const Pack pack = load(weight, span(p.weight, row, column));
      BT_UNROLL
      for (int i = 0; i < kPack; ++i)
        absmax = max(absmax, pack.v[i] == pack.v[i] ? math::abs(pack.v[i]) : math::infinity());
    }
    const float scale = int8_scale(reduce_row<Max>(at, shared, row, absmax));
    if (row.leader) scales[row.index] = scale;
    for (i64 column = row.first; column < row.width; column += row.jump) {
      const Pack pack = load(weight, span(p.weight, row, column));
      BT_GLOBAL u8* to = packed + row.index * p.packed.stride + column;
      u64 bytes = 0;
      BT_UNROLL
      for (int i = 0; i < kPack; ++i) bytes |= u64(int(int8_code(pack.v[i], scale)) & 255) << 8 * i;
      if (p.packed.alignment >= 8) {
        touch(to, 8);
        *(BT_GLOBAL u64*)to = bytes;
      } else {
        for (int i = 0; i < kPack && column + i < row.width; ++i) to[i] = u8(bytes >> 8 * i);
      }
    }
  }
};

BT_KERNEL(Dequantize)
BT_KERNEL(QuantizeBlocks)
BT_KERNEL(QuantizeInt8)

}  // namespace gpu
}  // namespace bt
