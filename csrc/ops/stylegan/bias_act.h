// StyleGAN's activations, each with its first two derivatives. V is a GPU thread's float or a CPU vector.
#pragma once
#include "common/activation.h"

namespace bt {

enum Act : int { kActLinear, kActRelu, kActLrelu, kActTanh, kActSigmoid, kActElu, kActSelu, kActSoftplus, kActSwish };

// log(1 + e) for e from 0 to 1. The quotient makes up for what the sum rounds away.
template <typename V>
BT_FN V log_of_one_plus(V e) {
  const V sum = V(1) + e;
  return math::select(sum == V(1), e, math::log(sum) * (e / (sum - V(1))));
}

// ELU and SELU are `above` x for positive x, and else `below` (exp(x) - 1).
template <typename V>
BT_FN V act_above(Act act) {
  return act == kActSelu ? V(BT_REAL(1.0507009873554805)) : V(1);
}
template <typename V>
BT_FN V act_below(Act act) {
  return act == kActSelu ? V(BT_REAL(1.7580993408473768)) : V(1);
}

template <typename V>
BT_FN V act_value(Act act, V x, V alpha) {
  if (act == kActLinear) return x;
  if (act == kActLrelu) return math::leaky_relu(x, alpha);
  if (act == kActRelu) return math::activate(kRelu, x);
  if (act == kActTanh) return math::tanh(x);
  if (act == kActSigmoid) return math::sigmoid(x);
  if (act == kActSwish) return math::silu(x);
  if (act == kActSoftplus) return math::at_least(x, V(0)) + log_of_one_plus(math::exp(V(0) - math::abs(x)));
  return math::select(x < V(0), act_below<V>(act) * math::expm1_of_negative(x), act_above<V>(act) * x);
}

// Of order 1 or 2.
template <typename V>
BT_FN V act_derivative(Act act, int order, V x, V alpha) {
  const bool first = order == 1;
  if (act == kActLrelu) return first ? math::select(x > V(0), V(1), alpha) : V(0);
  if (act <= kActRelu || act == kActSwish)
    return math::activation_derivative(act == kActLinear ? kIdentity : act == kActRelu ? kRelu : kSilu, order, x);
  if (act == kActElu || act == kActSelu)
    return math::select(x > V(0), first ? act_above<V>(act) : V(0), act_below<V>(act) * math::exp(x));
  // tanh(x) is 2 sigmoid(2x) - 1, and softplus has the slope sigmoid(x).
  const math::Logistic<V> s = math::logistic(act == kActTanh ? V(2) * x : x);
  const V sigmoid_slope = s.value * s.complement;
  if (act == kActSoftplus) return first ? s.value : sigmoid_slope;
  return (first ? sigmoid_slope : sigmoid_slope * (s.complement - s.value)) * V(act == kActSigmoid ? 1.0f
                                                                                : first            ? 4.0f
                                                                                                   : 8.0f);
}

template <typename V>
struct ActSettings {
  V alpha, gain, limit;  // the limit may be infinite
};

// clamp(gain act(x), -limit, limit).
template <typename V>
BT_FN V clamped_act(Act act, V x, ActSettings<V> s) {
  return math::clamp(act_value(act, x, s.alpha) * s.gain, V(0) - s.limit, s.limit);
}

// grad times that function's derivative of order 1 or 2. Without a limit, the activation's value is not needed.
template <typename V>
BT_FN V clamped_act_backward(Act act, int order, bool limited, V grad, V x, ActSettings<V> s) {
  const V unclamped = grad * (act_derivative(act, order, x, s.alpha) * s.gain);
  return limited ? math::select(math::abs(act_value(act, x, s.alpha) * s.gain) <= s.limit, unclamped, V(0)) : unclamped;
}

// The same for a functor with the scalars (alpha, gain, limit) and the modes (act, signed_order). The order is negated
// if there is a limit.
template <typename V, typename Scalars, typename Modes>
BT_FN V clamped_act_backward(BT_LOCAL const Scalars& scalar, BT_LOCAL const Modes& mode, V grad, V x) {
  const bool limited = mode.signed_order < 0;
  const ActSettings<V> settings = {scalar.alpha, scalar.gain, scalar.limit};
  return clamped_act_backward(Act(mode.act), limited ? -mode.signed_order : mode.signed_order, limited, grad, x,
                              settings);
}

}  // namespace bt
