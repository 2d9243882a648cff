#pragma once
#include "common/blocks.h"
#include "common/operand.h"
#include "cpu/kernel.h"

namespace bt {

// y[rows, weight.rows] = x weight^T + bias; backward, y[rows, weight.columns] = x weight. An int8 weight's rows are
// multiplied by `scales`.
struct PackedLinearParams {
  i64 rows;
  Packed weight;
  Operand x, scales, bias, y;
};

BT_CPU_KERNEL(packed_linear, const PackedLinearParams& p, const void* x, const u8* weight, const void* scales,
              const void* bias, void* y)
BT_CPU_KERNEL(packed_backward, const PackedLinearParams& p, const void* x, const u8* weight, const void* scales,
              const void* bias, void* y)
// These quantise x and multiply in integers: in groups by a GGUF weight, and in whole rows by an int8 one.
BT_CPU_KERNEL(int8_linear, const PackedLinearParams& p, const void* x, const u8* weight, const void* scales,
              const void* bias, void* y)
BT_CPU_KERNEL(integer_linear, const PackedLinearParams& p, const void* x, const u8* weight, const void* scales,
              const void* bias, void* y)

// Row i of the result, which is contiguous, is row indices[i], or row i if there are no indices.
struct DequantizeParams {
  i64 count;
  Packed blocks;
  Operand out;
  DType index_dtype;
};

BT_CPU_KERNEL(dequantize, const DequantizeParams& p, const u8* blocks, const void* indices, void* out)

// The packed rows are contiguous.
struct QuantizeParams {
  Operand weight;
  Packed packed;
};

BT_CPU_KERNEL(quantize_blocks, const QuantizeParams& p, const void* weight, u8* packed)
BT_CPU_KERNEL(quantize_int8, const QuantizeParams& p, const void* weight, u8* packed, float* scales)

}  // namespace bt
