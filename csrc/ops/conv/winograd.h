// Winograd's F(2x2, 3x3): a 2 by 2 tile of outputs takes 16 products for each pair of channels, and not 36. Its
// constants are 1 and 1/2, so it rounds about as a direct sum does, and a NaN stays within its own windows.
#pragma once
#include "common/operand.h"
#include "cpu/kernel.h"

namespace bt {

// A 3 by 3 convolution of stride 1, in float32. x and y are [N, C, H, W] with any strides.
struct WinogradParams {
  i64 images, inputs, outputs, height, width;  // of y
  i64 padding[2];
  Operand x, weight, scales, bias, y;  // the weight is [outputs, inputs, 9], and may be int8
  int reversed;                        // whether its taps are
};

BT_CPU_KERNEL(winograd, const WinogradParams& p, const void* x, const void* weight, const void* scales,
              const void* bias, void* y)

}  // namespace bt
