#pragma once
#include "host/dense_functor.h"
#include "host/reduction_functor.h"

namespace bt {

// What to subtract from the logits: their maximum, or 0 if all are -inf, so that the weights are then 0 and not NaN.
template <typename V>
BT_FN V softmax_shift(V max_logit) {
  return math::select(max_logit == V(-math::infinity()), V(0), max_logit);
}

template <typename V>
BT_FN V inverse_or_zero(V x) {
  return math::select(x == V(0), V(0), V(1) / x);
}

// y = exp(x - max) / z, where z = sum(exp(x - max)).
template <bool kMasked>
struct Softmax {
  BT_CONST int kOptions = kFirstSumIsMax | kCachesElement;
  BT_CONST bool kLight = !kMasked;
  BT_FIRST_INPUTS(1 + kMasked, x, mask)
  BT_SUMS(max, z)
  BT_SUMS_PER_PASS(1, 1, 0)
  BT_STATE(shift, inverse_z)
  BT_OUTPUTS(y)
  BT_EACH_ELEMENT {
    const V x = kMasked ? where(in.mask, in.x, V(-math::infinity())) : in.x;
    if (pass == 0) term.max = x;
    if (pass == 1) term.z = cached = math::exp_of_negative(x - state.shift);
    if (pass == 2) out.y = cached_or(cached, math::exp_of_negative(x - state.shift)) * state.inverse_z;
  }
  BT_BETWEEN_PASSES {
    if (passes_done == 1) state.shift = softmax_shift(total.max);
    if (passes_done == 2) state.inverse_z = inverse_or_zero(total.z);
  }
};
BT_REDUCTION(Softmax<false>)
BT_DENSE_REDUCTION(Softmax<false>, 0)
BT_REDUCTION(Softmax<true>)

// grad_x = y (grad - sum(y grad)). Where y is 0, grad may be NaN.
struct SoftmaxBackward {
  BT_CONST bool kLight = true;
  BT_INPUTS(y, grad)
  BT_SUMS(dot)
  BT_SUMS_PER_PASS(1, 0)
  BT_OUTPUTS(grad_x)
  BT_EACH_ELEMENT {
    if (pass == 0) term.dot = where(in.y, in.y * in.grad, V(0));
    if (pass == 1) out.grad_x = where(in.y, in.y * (in.grad - total.dot), V(0));
  }
  BT_BETWEEN_PASSES {}
};
BT_REDUCTION(SoftmaxBackward)
BT_DENSE_REDUCTION(SoftmaxBackward, 0)

}  // namespace bt
