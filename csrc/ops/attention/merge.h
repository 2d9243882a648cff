// Joins attention over two sets of keys. With lse = log(exp(lse_a) + exp(lse_b)) and wa = exp(lse_a - lse):
//
//   out   = wa a + wb b
//   da    = wa G
//   dlse_a = wa (g + wb G . (a - b))     where G is the gradient of out, and g that of lse
//
// A part whose log-sum-exp is infinite saw no key. Its weight is 0, and its values are not read.
#pragma once
#include "common/operand.h"
#include "cpu/kernel.h"

namespace bt {

struct MergeParams {
  i64 rows, length, heads, width;
  Operand a, b, grad;                   // [batch, length, heads, width], with a unit step; such results are dense
  Operand lse_a, lse_b, lse, grad_lse;  // [batch, length, heads, 1]; such results are all laid out as `lse` is
};

BT_CPU_KERNEL(merge_parts, const MergeParams& p, const void* a, const void* lse_a, const void* b, const void* lse_b,
              void* out, void* lse)
BT_CPU_KERNEL(merge_parts_backward, const MergeParams& p, const void* a, const void* lse_a, const void* b,
              const void* lse_b, const void* grad, const void* grad_lse, void* grad_a, void* grad_lse_a, void* grad_b,
              void* grad_lse_b)

}  // namespace bt
