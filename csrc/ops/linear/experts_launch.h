// The products of experts, for checked arguments. `experts` is [T, K], and the rows are [T, K, features]; where a
// token's choices share a row, its second stride is 0.
#pragma once
#include "ops/linear/any_weight.h"

namespace bt {

// With `transposed`, which is for packed weights, the rows are multiplied by the weight as it is.
void grouped_linear_into(const Check& check, const Tensor& x, const Tensor& experts, AnyWeight& weight, bool transposed,
                         bool int8_activations, const Tensor& y);

void grouped_outer_into(const Check& check, const Tensor& a, const Tensor& b, const Tensor& experts, const Tensor& y);

}  // namespace bt
