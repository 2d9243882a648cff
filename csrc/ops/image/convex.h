// Each subpixel is a softmax-weighted mean of its pixel's nine neighbours, which come unfolded, in the arithmetic type.
#pragma once
#include "common/activation.h"
#include "common/operand.h"
#include "cpu/kernel.h"

namespace bt {

BT_CONST int kNeighbours = 9;

// All are contiguous: neighbours [batch, channels, 9, pixels], weights [batch, 9, factor^2, pixels], and the fine image
// [batch, channels, height, factor, width, factor]. A gradient is like what it belongs to.
struct ConvexParams {
  i64 batch, channels, height, width, factor;
  DType weights, fine;
};

// From the gradients of the shares to those of the weights.
template <typename V>
BT_FN void softmax_backward(BT_LOCAL const V* share, BT_LOCAL V* grad_share) {
  V mean(0);
  BT_UNROLL
  for (int k = 0; k < kNeighbours; ++k) mean = math::fma(share[k], grad_share[k], mean);
  BT_UNROLL
  for (int k = 0; k < kNeighbours; ++k) grad_share[k] = share[k] * (grad_share[k] - mean);
}

BT_CPU_KERNEL(convex, const ConvexParams& p, const void* neighbours, const void* weights, void* fine)
BT_CPU_KERNEL(convex_backward, const ConvexParams& p, const void* neighbours, const void* weights, const void* grad,
              void* grad_neighbours, void* grad_weights)

}  // namespace bt
