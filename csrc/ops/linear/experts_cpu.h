#pragma once
#include "ops/linear/experts.h"
#include "ops/linear/weight_view.h"

namespace bt {

// y[pair] = x[pair] times the transpose of its expert's weight, plus the bias; or `transposed`, times a packed weight
// as it is. y is contiguous, and has x's dtype.
struct GroupedLinearParams {
  Pairs pairs;
  PairRows x;
  WeightView first;
  ExpertStrides strides;
  bool transposed, int8_activations;
};

BT_CPU_KERNEL(grouped_linear, const GroupedLinearParams& p, const void* experts, const void* x, void* y)

}  // namespace bt
