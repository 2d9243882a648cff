#pragma once
#include "common/vec_math.h"
#include "host/pointwise_functor.h"

namespace bt {

// A scan's time step: clamp(softplus(dt + bias), low, high). A NaN passes both bounds.
struct TimeStep {
  BT_INPUTS(dt, bias)
  BT_SCALARS(low, high)
  BT_MODES(softplus)
  BT_OUTPUTS(y)
  BT_APPLY {
    V y = in.dt + in.bias;
    if (mode.softplus) {
      // log(1 + e), times the share of e that the sum has kept.
      const V e = math::exp_of_negative(V(0) - math::abs(y)), sum = V(1) + e;
      y = math::select(y < V(0), V(0), y) + math::select(sum == V(1), e, math::log(sum) * e / (sum - V(1)));
    }
    out.y = math::select(y < scalar.low, scalar.low, math::select(y > scalar.high, scalar.high, y));
  }
};
BT_POINTWISE(TimeStep)

}  // namespace bt
