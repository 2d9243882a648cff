#pragma once
#include "cpu/kernel.h"
#include "math/operand.h"

namespace bt {

// Pair (a, b) becomes (a cos - b sin, a sin + b cos). Features past the pairs are copied.
struct RopeParams {
  i64 batch, length, heads, width, pairs;
  Operand x, y;      // [batch, length, heads, width]
  Operand cos, sin;  // [batch, length, pairs]
  int interleaved;   // pair i is (2i, 2i + 1), not (i, i + pairs)
};

BT_CPU_KERNEL(rope, const RopeParams& p, const void* x, const void* cos, const void* sin, void* y)

}  // namespace bt
