// The mean squared error, and binary cross-entropy.
#pragma once
#include "common/activation.h"
#include "host/reduction_functor.h"

namespace bt {

// factor sum((prediction - target)^2).
struct SquaredDistance {
  BT_INPUTS(prediction, target)
  BT_SCALARS(factor)
  BT_SUMS(square)
  BT_SUMS_PER_PASS(1)
  BT_RESULTS(loss)
  BT_EACH_ELEMENT { term.square = (in.prediction - in.target) * (in.prediction - in.target); }
  BT_BETWEEN_PASSES {
    if (passes_done == 1) result.loss = total.square * scalar.factor;
  }
};
BT_REDUCTION(SquaredDistance)

// softplus(x) and softplus(-x), which share log(1 + exp(-|x|)).
template <typename V>
struct Softplus {
  V of_x, of_minus_x;
};

template <typename V>
BT_FN Softplus<V> softplus(V x) {
  const V small = math::exp_of_negative(V(0) - math::abs(x)), sum = V(1) + small;
  const V shared = math::log(sum) + (small - (sum - V(1)));  // the last term is what the sum's rounding lost
  return {math::at_least(x, V(0)) + shared, math::at_least(V(0) - x, V(0)) + shared};
}

// sum(pos_weight target softplus(-x) + (1 - target) softplus(x)), over the elements that the mask keeps.
struct Bce {
  BT_INPUTS(x, target, mask)
  BT_SCALARS(pos_weight)
  BT_SUMS(loss)
  BT_SUMS_PER_PASS(1)
  BT_RESULTS(loss)
  BT_EACH_ELEMENT {
    const Softplus<V> s = softplus(in.x);
    term.loss =
        where(in.mask, math::fma(scalar.pos_weight * in.target, s.of_minus_x, (V(1) - in.target) * s.of_x), V(0));
  }
  BT_BETWEEN_PASSES {
    if (passes_done == 1) result.loss = total.loss;
  }
};
BT_REDUCTION(Bce)

// The gradient of x, or with `of_target` that of the target.
struct BceBackward {
  BT_INPUTS(x, target, mask)
  BT_SLICE_INPUTS(grad_loss)
  BT_SCALARS(pos_weight)
  BT_MODES(of_target)
  BT_SUMS_PER_PASS(0)
  BT_OUTPUTS(grad)
  BT_EACH_ELEMENT {
    V derivative;
    if (mode.of_target) {
      const Softplus<V> s = softplus(in.x);
      derivative = scalar.pos_weight * s.of_minus_x - s.of_x;
    } else {
      const math::Logistic<V> s = math::logistic(in.x);
      derivative = (V(1) - in.target) * s.value - scalar.pos_weight * in.target * s.complement;
    }
    out.grad = where(in.mask, slice.grad_loss * derivative, V(0));
  }
  BT_BETWEEN_PASSES {}
};
BT_REDUCTION(BceBackward)

}  // namespace bt
