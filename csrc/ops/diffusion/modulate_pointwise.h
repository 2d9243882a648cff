#pragma once
#include "host/pointwise_functor.h"

namespace bt {

// (x, scale, shift). The scalar is added to the scale.
struct Modulate {
  BT_CONST int kInputs = 3, kOutputs = 1;
  template <typename V>
  static BT_FN void apply(BT_LOCAL const V* in, BT_LOCAL V* out, BT_LOCAL const Arguments<V>& args) {
    out[0] = math::fma(in[0], in[1] + args.scalar[0], in[2]);
  }
};
BT_POINTWISE(Modulate)

}  // namespace bt
