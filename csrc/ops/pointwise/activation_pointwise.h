#pragma once
#include "common/activation.h"
#include "host/pointwise_functor.h"

namespace bt {

// The activations that no product fuses. They are numbered on from those that one does.
BT_CONST int kTanh = kQuickGelu + 1, kSigmoid = kTanh + 1, kElu = kTanh + 2, kLeakyRelu = kTanh + 3;

// The scalar is elu's alpha, or leaky_relu's slope.
template <int kKind>
struct Activate {
  BT_CONST int kInputs = 1, kOutputs = 1;
  template <typename V>
  static BT_FN void apply(BT_LOCAL const V* in, BT_LOCAL V* out, BT_LOCAL const Arguments<V>& args) {
    if (kKind < kTanh) out[0] = math::activate(Activation(kKind), in[0]);
    if (kKind == kTanh) out[0] = math::tanh(in[0]);
    if (kKind == kSigmoid) out[0] = math::sigmoid(in[0]);
    if (kKind == kElu) out[0] = math::elu(in[0], args.scalar[0]);
    if (kKind == kLeakyRelu) out[0] = math::leaky_relu(in[0], args.scalar[0]);
  }
};
BT_POINTWISE(Activate<kRelu>)
BT_POINTWISE(Activate<kGelu>)
BT_POINTWISE(Activate<kGeluExact>)
BT_POINTWISE(Activate<kSilu>)
BT_POINTWISE(Activate<kQuickGelu>)
BT_POINTWISE(Activate<kTanh>)
BT_POINTWISE(Activate<kSigmoid>)
BT_POINTWISE(Activate<kElu>)
BT_POINTWISE(Activate<kLeakyRelu>)

// (grad, x) to grad times the slope at x, or for order 2 times the slope's derivative. The modes are the activation and
// whether the order is 2. For tanh and sigmoid x is the result, which gives the slope too, and relu takes either.
struct ActivationBackward {
  BT_CONST int kInputs = 2, kOutputs = 1, kUsualModes = (2 << kLeakyRelu) - 2;
  template <typename V>
  static BT_FN void apply(BT_LOCAL const V* in, BT_LOCAL V* out, BT_LOCAL const Arguments<V>& args) {
    const V grad = in[0], x = in[1];
    const int kind = args.mode[0];
    const bool first = args.mode[1] == 0;
    if (kind == kRelu) {
      out[0] = first ? math::select(x <= V(0), V(0), grad) : V(0);
    } else if (kind == kLeakyRelu) {
      out[0] = first ? math::select(x > V(0), grad, grad * args.scalar[0]) : V(0);
    } else if (kind == kElu) {
      out[0] = math::select(x > V(0), first ? grad : V(0), grad * args.scalar[0] * math::exp(x));
    } else if (kind == kTanh) {
      out[0] = grad * (first ? (V(1) - x) * (V(1) + x) : V(-2) * x);
    } else if (kind == kSigmoid) {
      out[0] = grad * (first ? x * (V(1) - x) : V(1) - V(2) * x);
    } else {
      out[0] = grad * math::activation_derivative(Activation(kind), first ? 1 : 2, x);
    }
  }
};
BT_POINTWISE(ActivationBackward)

// (a, b) to activation(a) b.
template <Activation kKind>
struct Gated {
  BT_CONST int kInputs = 2, kOutputs = 1;
  template <typename V>
  static BT_FN void apply(BT_LOCAL const V* in, BT_LOCAL V* out, BT_LOCAL const Arguments<V>&) {
    out[0] = math::activate(kKind, in[0]) * in[1];
  }
};
BT_POINTWISE(Gated<kSilu>)
BT_POINTWISE(Gated<kGelu>)
BT_POINTWISE(Gated<kGeluExact>)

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

// The same. The mode is whether the GELU is exact.
struct GegluBackward {
  BT_CONST int kInputs = 3, kOutputs = 2, kUsualModes = 3;
  template <typename V>
  static BT_FN void apply(BT_LOCAL const V* in, BT_LOCAL V* out, BT_LOCAL const Arguments<V>& args) {
    const math::Gate<V> gate = math::gate(args.mode[0] ? kGeluExact : kGelu, in[1]);
    out[0] = in[0] * in[2] * math::fma(in[1], gate.slope, gate.value);
    out[1] = in[0] * (in[1] * gate.value);
  }
};
BT_POINTWISE(GegluBackward)

}  // namespace bt
