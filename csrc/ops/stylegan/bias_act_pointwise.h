#pragma once
#include "host/pointwise_functor.h"
#include "ops/stylegan/bias_act.h"

namespace bt {

struct BiasAct {
  BT_INPUTS(x, bias)
  BT_SCALARS(alpha, gain, limit)
  BT_MODES(act)
  BT_OUTPUTS(y)
  BT_APPLY {
    const ActSettings<V> settings = {scalar.alpha, scalar.gain, scalar.limit};
    out.y = clamped_act(Act(mode.act), in.x + in.bias, settings);
  }
};
BT_POINTWISE(BiasAct)

// For a call with no bias.
struct BiasActBackward {
  BT_INPUTS(grad, x)
  BT_SCALARS(alpha, gain, limit)
  BT_MODES(act, signed_order)
  BT_OUTPUTS(grad_x)
  BT_APPLY { out.grad_x = clamped_act_backward(scalar, mode, in.grad, in.x); }
};
BT_POINTWISE(BiasActBackward)

}  // namespace bt
