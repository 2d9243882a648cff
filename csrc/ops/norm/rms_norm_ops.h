// The host function of `rms_norm`, for ops of other families that start with one.
#pragma once
#include "host/tensors.h"

namespace bt {

Tensor rms_norm(const Tensor& x, const OptionalTensor& weight, double eps, double weight_offset);

}  // namespace bt
