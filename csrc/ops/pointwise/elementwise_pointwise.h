#pragma once
#include "host/pointwise_functor.h"

namespace bt {

enum Function : int { kLog, kExp, kRound, kSin, kCos, kRsqrt, kScale, kClamp };

// The scalars are scale's factor, or clamp's bounds in order.
template <Function kFunction>
struct Elementwise {
  BT_CONST int kInputs = 1, kOutputs = 1;
  template <typename V>
  static BT_FN void apply(BT_LOCAL const V* in, BT_LOCAL V* out, BT_LOCAL const Arguments<V>& args) {
    if (kFunction == kLog) out[0] = math::log(in[0]);
    if (kFunction == kExp) out[0] = math::exp(in[0]);
    if (kFunction == kRound) out[0] = math::round_to_even(in[0]);
    if (kFunction == kSin) out[0] = math::sin(in[0]);
    if (kFunction == kCos) out[0] = math::cos(in[0]);
    if (kFunction == kRsqrt) out[0] = math::rsqrt(in[0]);
    if (kFunction == kScale) out[0] = in[0] * args.scalar[0];
    if (kFunction == kClamp) out[0] = math::clamp(in[0], args.scalar[0], args.scalar[1]);
  }
};
BT_POINTWISE(Elementwise<kLog>)
BT_POINTWISE(Elementwise<kExp>)
BT_POINTWISE(Elementwise<kRound>)
BT_POINTWISE(Elementwise<kSin>)
BT_POINTWISE(Elementwise<kCos>)
BT_POINTWISE(Elementwise<kRsqrt>)
BT_POINTWISE(Elementwise<kScale>)
BT_POINTWISE(Elementwise<kClamp>)

// (grad, x) to grad times a derivative at x. The modes are the function and the order, 1 or 2.
struct ElementwiseBackward {
  BT_CONST int kInputs = 2, kOutputs = 1;
  template <typename V>
  static BT_FN void apply(BT_LOCAL const V* in, BT_LOCAL V* out, BT_LOCAL const Arguments<V>& args) {
    const V grad = in[0], x = in[1];
    const int function = args.mode[0];
    const bool first = args.mode[1] == 1;
    if (function == kClamp) {
      out[0] = first ? math::select(x >= args.scalar[0], math::select(x <= args.scalar[1], grad, V(0)), V(0)) : V(0);
    } else if (function == kRsqrt) {
      const V y = math::rsqrt(x), cube = y * y * y;
      out[0] = grad * (first ? V(-0.5f) * cube : V(0.75f) * cube * y * y);
    } else {
      const V wave = (function == kSin) == first ? math::cos(x) : math::sin(x);
      out[0] = grad * wave * V(function == kSin && first ? 1.0f : -1.0f);
    }
  }
};
BT_POINTWISE(ElementwiseBackward)

struct Axpby {
  BT_CONST int kInputs = 2, kOutputs = 1;
  template <typename V>
  static BT_FN void apply(BT_LOCAL const V* in, BT_LOCAL V* out, BT_LOCAL const Arguments<V>& args) {
    out[0] = math::fma(args.scalar[0], in[0], args.scalar[1] * in[1]);
  }
};
BT_POINTWISE(Axpby)

struct Threshold {
  BT_CONST int kInputs = 1, kOutputs = 1;
  template <typename V>
  static BT_FN void apply(BT_LOCAL const V* in, BT_LOCAL V* out, BT_LOCAL const Arguments<V>& args) {
    out[0] = math::select(in[0] > args.scalar[0], V(1), V(0));
  }
};
BT_POINTWISE_MIXED_ONLY(Threshold)

// The engines do the converting.
struct IntegerMove {
  BT_CONST int kInputs = 1, kOutputs = 1, kMoves = 1;
  template <typename V>
  static BT_FN void apply(BT_LOCAL const V* in, BT_LOCAL V* out, BT_LOCAL const Arguments<V>&) {
    out[0] = in[0];
  }
};
BT_POINTWISE_INTEGERS(IntegerMove)

}  // namespace bt
