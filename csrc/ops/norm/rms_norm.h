#pragma once
#include "common/operand.h"
#include "cpu/kernel.h"

namespace bt {

// s = x + residual;  rstd = rsqrt(sum(s^2) / divisor + eps);  y = s rstd (weight + weight_offset).
// y is computed from the sum before it is rounded.
struct RmsNormParams {
  i64 rows, width;
  i64 divisor;                          // the width, or 1 for an L2 norm
  Operand x, residual, weight, y, sum;  // residual and sum are absent together
  Real eps, weight_offset;
  int keep_rstd;
};

BT_CPU_KERNEL(rms_norm, const RmsNormParams& p, const void* x, const void* residual, const void* weight, void* y,
              void* sum, void* rstd)

// With n = x rstd and h = grad (weight + weight_offset):  grad_x = rstd (h - n sum(h n) / divisor) + grad_sum.
// Each chunk of rows adds its grad n into one row of `partials`, if that is present.
struct RmsNormBackwardParams {
  i64 rows, width, divisor, chunks;
  Operand grad, grad_sum, x, weight, grad_x, partials;
  Real weight_offset;
};

BT_CPU_KERNEL(rms_norm_backward, const RmsNormBackwardParams& p, const void* grad, const void* grad_sum, const void* x,
              const void* weight, const void* rstd, void* grad_x, void* partials)

}  // namespace bt
