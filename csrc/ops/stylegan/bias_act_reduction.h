#pragma once
#include "host/reduction_functor.h"
#include "ops/stylegan/bias_act.h"

namespace bt {

// The backward of a call with a bias. A slice is a channel, and grad_bias is the sum of grad_x before that is rounded.
struct BiasActSums {
  BT_INPUTS(grad, x)
  BT_SLICE_INPUTS(bias)
  BT_SCALARS(alpha, gain, limit)
  BT_MODES(act, signed_order)
  BT_SUMS(grad_x)
  BT_SUMS_PER_PASS(1)
  BT_OUTPUTS(grad_x)
  BT_RESULTS(grad_bias)
  BT_EACH_ELEMENT { term.grad_x = out.grad_x = clamped_act_backward(scalar, mode, in.grad, in.x + slice.bias); }
  BT_BETWEEN_PASSES {
    if (passes_done == 1) result.grad_bias = total.grad_x;
  }
};
BT_REDUCTION_BOTH_WAYS(BiasActSums)

}  // namespace bt
