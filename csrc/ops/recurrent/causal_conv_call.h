// One checked call of the causal convolution, and the two ways to compute it.
#pragma once
#include "host/check.h"

namespace bt {

struct ConvCall {
  const Check& check;
  Tensor x;  // [B, C, T]
  Tensor weight;
  OptionalTensor bias, initial, ids;
  Activation activation;
  i64 dilation;

  i64 reach() const { return (weight.size(-1) - 1) * dilation; }
};

// What is undefined is not wanted. `initial` is as long as the reach, and the others are contiguous or channels-last.
struct ConvGradients {
  Tensor x, weight, bias, initial;
};

// Our kernels, for a weight [C, W]. `last` is as long as the initial state, and may be that tensor, or undefined.
void depthwise_conv(const ConvCall& call, const Tensor& y, const Tensor& last);
void depthwise_conv_backward(const ConvCall& call, const Tensor& grad, const OptionalTensor& grad_last,
                             const ConvGradients& out);

// ATen's convolution, for a weight [out, C / groups, W].
void grouped_conv(const ConvCall& call, const Tensor& y, const Tensor& last);
void grouped_conv_backward(const ConvCall& call, const Tensor& grad, const OptionalTensor& grad_last,
                           const ConvGradients& out);

}  // namespace bt
