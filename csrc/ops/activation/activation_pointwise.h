#pragma once
#include "core/formula.h"
#include "math/activation.h"

namespace bt {

// (a, b) to silu(a) b.
struct Swiglu {
  BT_CONST int kInputs = 2, kOutputs = 1;
  template <typename V>
  static BT_FN void apply(BT_LOCAL const V* in, BT_LOCAL V* out, BT_LOCAL const Arguments<V>&) {
    out[0] = math::silu(in[0]) * in[1];
  }
};
BT_POINTWISE(Swiglu)

// (grad, a, b) to the gradients of a and b.
struct SwigluBackward {
  BT_CONST int kInputs = 3, kOutputs = 2;
  template <typename V>
  static BT_FN void apply(BT_LOCAL const V* in, BT_LOCAL V* out, BT_LOCAL const Arguments<V>&) {
    const math::Logistic<V> s = math::logistic(in[1]);
    out[0] = in[0] * in[2] * (s.value * math::fma(in[1], s.rest, V(1)));
    out[1] = in[0] * (in[1] * s.value);
  }
};
BT_POINTWISE(SwigluBackward)

// (grad, x) to grad times a derivative at x. The modes are the activation and the order.
struct ActivationBackward {
  BT_CONST int kInputs = 2, kOutputs = 1;
  template <typename V>
  static BT_FN void apply(BT_LOCAL const V* in, BT_LOCAL V* out, BT_LOCAL const Arguments<V>& args) {
    out[0] = in[0] * math::activation_derivative(Activation(args.mode[0]), args.mode[1], in[1]);
  }
};
BT_POINTWISE(ActivationBackward)

}  // namespace bt
