#pragma once
#include "common/activation.h"
#include "host/pointwise_functor.h"

namespace bt {

// The activation that follows ATen's GEMM on a CPU.
struct LinearEpilogue {
  BT_INPUTS(x)
  BT_MODES(activation)
  BT_OUTPUTS(y)
  BT_APPLY { out.y = math::activate(Activation(mode.activation), in.x); }
};
BT_POINTWISE(LinearEpilogue)

}  // namespace bt
