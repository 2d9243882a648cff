#pragma once
#include "host/pointwise_functor.h"

namespace bt {

struct Divide {
  BT_INPUTS(a, b)
  BT_OUTPUTS(y)
  BT_APPLY { out.y = in.a / in.b; }
};
BT_POINTWISE_MIXED(Divide)

// Integers must wrap on overflow, which only unsigned arithmetic promises.
struct IntegerAdd {
  BT_INPUTS(a, b)
  BT_SCALARS(alpha)
  BT_OUTPUTS(y)
  BT_APPLY { out.y = V(u64(in.a) + u64(scalar.alpha) * u64(in.b)); }
};
BT_POINTWISE_INTEGERS(IntegerAdd)

struct IntegerMultiply {
  BT_INPUTS(a, b)
  BT_OUTPUTS(y)
  BT_APPLY { out.y = V(u64(in.a) * u64(in.b)); }
};
BT_POINTWISE_INTEGERS(IntegerMultiply)

// factor a b / divisor^power: every derivative of add, sub, mul and div has this form. It divides first, and once for
// each power, so that nothing overflows on the way.
struct Monomial {
  BT_INPUTS(a, b, divisor)
  BT_SCALARS(factor)
  BT_MODES(power)
  BT_OUTPUTS(y)
  BT_APPLY {
    V divided = in.a;
    for (int i = 0; i < mode.power; ++i) divided = divided / in.divisor;
    out.y = divided * in.b * scalar.factor;
  }
};
BT_POINTWISE_MIXED(Monomial)

}  // namespace bt
