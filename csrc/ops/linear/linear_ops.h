// The host functions of `linear` and `matmul`, for ops of other families that are built on a product. A call from here
// skips the dispatcher, so it records no gradient and is not autocast.
#pragma once
#include <string_view>

#include "host/check.h"

namespace bt {

Tensor linear(const Tensor& x, const Tensor& weight, const OptionalTensor& bias, std::string_view activation);
Tensor matmul(const Tensor& a, const Tensor& b);

// y = x weight^T + bias, for checked arguments. `y` has rows that one stride walks.
void linear_into(const Check& check, const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                 const Tensor& y);

}  // namespace bt
