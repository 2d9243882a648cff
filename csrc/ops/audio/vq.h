// The nearest code c to x has the highest score, x . c - |c|^2 / 2. Of equals the first wins, and NaN never does.
// A vector whose best score is not finite gets code 0.
#pragma once
#include "common/operand.h"
#include "cpu/kernel.h"

namespace bt {

// CPU lanes count codes in floats.
BT_CONST i64 kMaxCodes = 1 << 24;

struct VqParams {
  i64 rows, codes, depth;
  Operand x, codebook, out;  // matrices with a unit step
  i64 parts;                 // how many blocks of a GPU share a vector's search
};

// The CPU's codebook is in the arithmetic type.
BT_CPU_KERNEL(vq_encode, const VqParams& p, const void* x, const void* codebook, void* out, i64* indices)

}  // namespace bt
