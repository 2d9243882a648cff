#pragma once
#include "host/pointwise_functor.h"

namespace bt {

// With `squared`, (prediction - target)^2, which is the unreduced MSE. Otherwise factor grad (prediction - target),
// which is its gradient.
struct Difference {
  BT_INPUTS(prediction, target, grad)
  BT_SCALARS(factor)
  BT_MODES(squared)
  BT_OUTPUTS(y)
  BT_APPLY {
    out.y = (in.prediction - in.target) * (mode.squared ? in.prediction - in.target : in.grad * scalar.factor);
  }
};
BT_POINTWISE(Difference)

}  // namespace bt
