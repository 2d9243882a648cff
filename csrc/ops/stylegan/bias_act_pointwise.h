#pragma once
#include "host/pointwise_functor.h"
#include "ops/stylegan/bias_act.h"

namespace bt {

// (x, bias).
struct BiasAct {
  BT_CONST int kInputs = 2, kOutputs = 1;
  template <typename V>
  static BT_FN void apply(BT_LOCAL const V* in, BT_LOCAL V* out, BT_LOCAL const Arguments<V>& args) {
    out[0] = shaped(Act(args.mode[0]), in[0] + in[1], shaping_of(args));
  }
};
BT_POINTWISE(BiasAct)

// (grad, x).
struct BiasActBackward {
  BT_CONST int kInputs = 2, kOutputs = 1;
  template <typename V>
  static BT_FN void apply(BT_LOCAL const V* in, BT_LOCAL V* out, BT_LOCAL const Arguments<V>& args) {
    out[0] = pulled(args, in[0], in[1]);
  }
};
BT_POINTWISE(BiasActBackward)

}  // namespace bt
