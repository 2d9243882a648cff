#pragma once
#include "host/images.h"

namespace bt {

// A convolution's integer arguments, checked against its input and weight.
struct Geometry {
  struct Given {
    at::IntArrayRef stride, padding, dilation;
    i64 groups;
    std::optional<at::IntArrayRef> output_padding = std::nullopt;  // of a transposed one
  };

  // `x` has that many axes after its channels.
  Geometry(const Check& check, const Tensor& x, const Tensor& weight, i64 axes, const Given& given);

  Extents stride, padding, dilation, output_padding;
  i64 groups;
  bool transposed;
  Shape result;
};

}  // namespace bt
