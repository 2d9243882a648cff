#pragma once
#include "host/pointwise_functor.h"

namespace bt {

// (a, b, c) to (a - b) c times the scalar. With the mode set, a - b takes c's place.
struct Difference {
  BT_CONST int kInputs = 3, kOutputs = 1;
  template <typename V>
  static BT_FN void apply(BT_LOCAL const V* in, BT_LOCAL V* out, BT_LOCAL const Arguments<V>& args) {
    out[0] = (in[0] - in[1]) * (args.mode[0] ? in[0] - in[1] : in[2] * args.scalar[0]);
  }
};
BT_POINTWISE(Difference)

}  // namespace bt
