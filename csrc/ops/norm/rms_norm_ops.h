// The host functions of the norms, for ops of other families that start with one.
#pragma once
#include "host/tensors.h"

namespace bt {

Tensor rms_norm(const Tensor& x, const OptionalTensor& weight, double eps, double weight_offset);

// The result, and the reciprocal of each row's length, which the backward takes.
std::tuple<Tensor, Tensor> l2_norm_forward(const Tensor& x, double eps);
Tensor l2_norm_backward(const Tensor& grad, const Tensor& x, const Tensor& rstd);

}  // namespace bt
