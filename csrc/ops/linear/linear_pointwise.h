#pragma once
#include "common/activation.h"
#include "host/pointwise_functor.h"

namespace bt {

// What is left to do after the vendor's GEMM. The mode is the activation.
struct LinearEpilogue {
  BT_CONST int kInputs = 1, kOutputs = 1;
  template <typename V>
  static BT_FN void apply(BT_LOCAL const V* in, BT_LOCAL V* out, BT_LOCAL const Arguments<V>& args) {
    out[0] = math::activate(Activation(args.mode[0]), in[0]);
  }
};
BT_POINTWISE(LinearEpilogue)

}  // namespace bt
