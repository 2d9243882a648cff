#pragma once
#include "host/pointwise_functor.h"

namespace bt {

// x (offset + scale) + shift.
struct Modulate {
  BT_INPUTS(x, scale, shift)
  BT_SCALARS(offset)
  BT_OUTPUTS(y)
  BT_APPLY { out.y = math::fma(in.x, in.scale + scalar.offset, in.shift); }
};
BT_POINTWISE(Modulate)

}  // namespace bt
