// A slice is the channels of one pixel.
#pragma once
#include "host/reduction_functor.h"

namespace bt {

// y = x / max(|x|, eps).
struct L2Normalize {
  BT_INPUTS(x)
  BT_SCALARS(inverse_eps)
  BT_SUMS(square)
  BT_SUMS_PER_PASS(1, 0)
  BT_STATE(scale)
  BT_OUTPUTS(y)
  BT_EACH_ELEMENT {
    if (pass == 0) term.square = in.x * in.x;
    if (pass == 1) out.y = in.x * state.scale;
  }
  BT_BETWEEN_PASSES {
    if (passes_done == 1) state.scale = math::at_most(math::rsqrt(total.square), scalar.inverse_eps);
  }
};
BT_REDUCTION_BOTH_WAYS(L2Normalize)

// grad_x = (grad - x (x . grad) / |x|^2) / |x|, or grad / eps where |x| is below eps.
struct L2NormalizeBackward {
  BT_INPUTS(x, grad)
  BT_SCALARS(inverse_eps)
  BT_SUMS(square, dot)
  BT_SUMS_PER_PASS(2, 0)
  BT_STATE(scale, projection)
  BT_OUTPUTS(grad_x)
  BT_EACH_ELEMENT {
    term.square = in.x * in.x;
    term.dot = in.x * in.grad;
    if (pass == 1) out.grad_x = state.scale * (in.grad - in.x * state.projection);
  }
  BT_BETWEEN_PASSES {
    if (passes_done != 1) return;
    const V inverse_norm = math::rsqrt(total.square);
    state.scale = math::at_most(inverse_norm, scalar.inverse_eps);
    state.projection = math::select(inverse_norm > scalar.inverse_eps, V(0), total.dot * inverse_norm * inverse_norm);
  }
};
BT_REDUCTION_BOTH_WAYS(L2NormalizeBackward)

}  // namespace bt
