#pragma once
#include "common/activation.h"
#include "ops/linear/weight_view.h"

namespace bt {

// z = the products of the normed x with each weight, side by side;  y = activation(z) + residual. Gated, the activated
// first half of z is multiplied by the second.
struct FusedLinearParams {
  i64 rows, depth, outputs;
  const WeightView* weights;
  Operand x, norm_weight, residual, y;
  Real eps, weight_offset;
  Activation activation;
  bool gated, int8_activations;
};

// For few rows, as each thread norms all of them.
BT_CPU_KERNEL(fused_linear, const FusedLinearParams& p, const void* x, const void* norm_weight, const void* residual,
              void* y)

}  // namespace bt
