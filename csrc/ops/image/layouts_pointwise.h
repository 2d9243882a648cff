#pragma once
#include "host/pointwise_functor.h"

namespace bt {

// (x, mean, std).
struct NormalizeImage {
  BT_CONST int kInputs = 3, kOutputs = 1;
  template <typename V>
  static BT_FN void apply(BT_LOCAL const V* in, BT_LOCAL V* out, BT_LOCAL const Arguments<V>&) {
    out[0] = (in[0] - in[1]) / in[2];
  }
};
BT_POINTWISE(NormalizeImage)

struct NormalizeBytes {
  BT_CONST int kInputs = 3, kOutputs = 1;
  template <typename V>
  static BT_FN void apply(BT_LOCAL const V* in, BT_LOCAL V* out, BT_LOCAL const Arguments<V>&) {
    out[0] = (in[0] / V(255) - in[1]) / in[2];
  }
};
BT_POINTWISE_MIXED_ONLY(NormalizeBytes)

}  // namespace bt
