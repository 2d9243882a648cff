// The pointwise functors that several families use.
#pragma once
#include "host/pointwise_functor.h"

namespace bt {

// A copy. The engine converts the dtype and the layout.
struct Move {
  BT_CONST bool kMoves = true;
  BT_INPUTS(x)
  BT_OUTPUTS(y)
  BT_APPLY { out.y = in.x; }
};
BT_POINTWISE_MIXED(Move)

// a + alpha b.
struct Add {
  BT_INPUTS(a, b)
  BT_SCALARS(alpha)
  BT_OUTPUTS(y)
  BT_APPLY { out.y = math::fma(in.b, scalar.alpha, in.a); }
};
BT_POINTWISE_MIXED(Add)

struct Multiply {
  BT_INPUTS(a, b)
  BT_OUTPUTS(y)
  BT_APPLY { out.y = in.a * in.b; }
};
BT_POINTWISE_MIXED(Multiply)

}  // namespace bt
