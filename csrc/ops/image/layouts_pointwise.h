#pragma once
#include "host/pointwise_functor.h"

namespace bt {

struct NormalizeImage {
  BT_INPUTS(x, mean, deviation)
  BT_OUTPUTS(y)
  BT_APPLY { out.y = (in.x - in.mean) / in.deviation; }
};
BT_POINTWISE(NormalizeImage)

struct NormalizeBytes {
  BT_INPUTS(byte, mean, deviation)
  BT_OUTPUTS(y)
  BT_APPLY { out.y = (in.byte / V(255) - in.mean) / in.deviation; }
};
BT_POINTWISE_MIXED_ONLY(NormalizeBytes)

}  // namespace bt
