#pragma once
#include "host/reduction_functor.h"

namespace bt {

// The gradients of x (offset + scale) + shift. A slice is one feature of all of a sample's tokens.
struct ModulateBackward {
  BT_INPUTS(grad, x)
  BT_SLICE_INPUTS(scale)
  BT_SCALARS(offset)
  BT_SUMS(grad_times_x, grad)
  BT_SUMS_PER_PASS(2)
  BT_OUTPUTS(grad_x)
  BT_RESULTS(grad_scale, grad_shift)
  BT_EACH_ELEMENT {
    term.grad_times_x = in.grad * in.x;
    term.grad = in.grad;
    out.grad_x = in.grad * (slice.scale + scalar.offset);
  }
  BT_BETWEEN_PASSES {
    if (passes_done == 1) result = {total.grad_times_x, total.grad};
  }
};
BT_REDUCTION_BOTH_WAYS(ModulateBackward)

}  // namespace bt
