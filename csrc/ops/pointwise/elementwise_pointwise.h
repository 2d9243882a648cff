#pragma once
#include "host/pointwise_functor.h"

namespace bt {

enum Function : int { kLog, kExp, kRound, kSin, kCos, kRsqrt, kClamp };

template <Function kFunction>
struct Elementwise {
  BT_INPUTS(x)
  BT_OUTPUTS(y)
  BT_APPLY {
    if (kFunction == kLog) out.y = math::log(in.x);
    if (kFunction == kExp) out.y = math::exp(in.x);
    if (kFunction == kRound) out.y = math::round_to_even(in.x);
    if (kFunction == kSin) out.y = math::sin(in.x);
    if (kFunction == kCos) out.y = math::cos(in.x);
    if (kFunction == kRsqrt) out.y = math::rsqrt(in.x);
  }
};
BT_POINTWISE(Elementwise<kLog>)
BT_POINTWISE(Elementwise<kExp>)
BT_POINTWISE(Elementwise<kRound>)
BT_POINTWISE(Elementwise<kSin>)
BT_POINTWISE(Elementwise<kCos>)
BT_POINTWISE(Elementwise<kRsqrt>)

struct Scale {
  BT_INPUTS(x)
  BT_SCALARS(factor)
  BT_OUTPUTS(y)
  BT_APPLY { out.y = in.x * scalar.factor; }
};
BT_POINTWISE(Scale)

struct Clamp {
  BT_INPUTS(x)
  BT_SCALARS(low, high)
  BT_OUTPUTS(y)
  BT_APPLY { out.y = math::clamp(in.x, scalar.low, scalar.high); }
};
BT_POINTWISE(Clamp)

// grad times the derivative of order 1 or 2 of clamp, rsqrt, sin or cos. The scalars are clamp's bounds.
struct ElementwiseBackward {
  BT_INPUTS(grad, x)
  BT_SCALARS(low, high)
  BT_MODES(function, order)
  BT_OUTPUTS(grad_x)
  BT_APPLY {
    const V grad = in.grad, x = in.x;
    const bool first = mode.order == 1;
    if (mode.function == kClamp) {
      out.grad_x = first ? math::select(x >= scalar.low, math::select(x <= scalar.high, grad, V(0)), V(0)) : V(0);
    } else if (mode.function == kRsqrt) {
      const V y = math::rsqrt(x), cube = y * y * y;
      out.grad_x = grad * (first ? V(-0.5f) * cube : V(0.75f) * cube * y * y);
    } else {
      // sin' = cos, sin'' = -sin, cos' = -sin and cos'' = -cos.
      const V wave = (mode.function == kSin) == first ? math::cos(x) : math::sin(x);
      out.grad_x = grad * wave * V(mode.function == kSin && first ? 1.0f : -1.0f);
    }
  }
};
BT_POINTWISE(ElementwiseBackward)

struct Axpby {
  BT_INPUTS(x, y)
  BT_SCALARS(a, b)
  BT_OUTPUTS(sum)
  BT_APPLY { out.sum = math::fma(scalar.a, in.x, scalar.b * in.y); }
};
BT_POINTWISE(Axpby)

struct Threshold {
  BT_INPUTS(x)
  BT_SCALARS(threshold)
  BT_OUTPUTS(above)
  BT_APPLY { out.above = math::select(in.x > scalar.threshold, V(1), V(0)); }
};
BT_POINTWISE_MIXED_ONLY(Threshold)

// Move, for integers that float32 would not hold.
struct IntegerMove {
  BT_CONST bool kMoves = true;
  BT_INPUTS(x)
  BT_OUTPUTS(y)
  BT_APPLY { out.y = in.x; }
};
BT_POINTWISE_INTEGERS(IntegerMove)

}  // namespace bt
