#pragma once
#include "core/formula.h"

namespace bt {

// (code, scale).
struct ExpandCodes {
  BT_CONST int kInputs = 2, kOutputs = 1;
  template <typename V>
  static BT_FN void apply(BT_LOCAL const V* in, BT_LOCAL V* out, BT_LOCAL const Arguments<V>&) {
    out[0] = in[0] * in[1];
  }
};
BT_POINTWISE_MIXED_ONLY(ExpandCodes)

struct AddBias {
  BT_CONST int kInputs = 2, kOutputs = 1;
  template <typename V>
  static BT_FN void apply(BT_LOCAL const V* in, BT_LOCAL V* out, BT_LOCAL const Arguments<V>&) {
    out[0] = in[0] + in[1];
  }
};
BT_POINTWISE(AddBias)

}  // namespace bt
