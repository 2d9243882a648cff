#pragma once
#include "core/formula.h"

namespace bt {

// The engines do the moving.
struct Move {
  BT_CONST int kInputs = 1, kOutputs = 1;
  template <typename V>
  static BT_FN void apply(BT_LOCAL const V* in, BT_LOCAL V* out, BT_LOCAL const Arguments<V>&) {
    out[0] = in[0];
  }
};
BT_POINTWISE(Move)

}  // namespace bt
