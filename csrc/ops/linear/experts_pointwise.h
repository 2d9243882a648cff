#pragma once
#include "common/activation.h"
#include "host/pointwise_functor.h"

namespace bt {

// activation(min(gate, limit)) (clamp(up, -limit, limit) + offset). A NaN passes both bounds.
template <typename V>
BT_FN V expert_gate(Activation activation, V gate, V up, V limit, V offset) {
  up = math::select(up > limit, limit, math::select(up < V(0) - limit, V(0) - limit, up));
  return math::activate(activation, math::select(gate > limit, limit, gate)) * (up + offset);
}

struct ExpertGate {
  BT_INPUTS(gate, up)
  BT_SCALARS(limit, offset)
  BT_MODES(activation)
  BT_OUTPUTS(y)
  BT_APPLY { out.y = expert_gate(Activation(mode.activation), in.gate, in.up, scalar.limit, scalar.offset); }
};
BT_POINTWISE(ExpertGate)

}  // namespace bt
