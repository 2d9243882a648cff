#pragma once
#include "host/reduction_functor.h"

namespace bt {

// factor sum(x).
struct ScaledSum {
  BT_INPUTS(x)
  BT_SCALARS(factor)
  BT_SUMS(x)
  BT_SUMS_PER_PASS(1)
  BT_RESULTS(sum)
  BT_EACH_ELEMENT { term.x = in.x; }
  BT_BETWEEN_PASSES {
    if (passes_done == 1) result.sum = total.x * scalar.factor;
  }
};
BT_REDUCTION_BOTH_WAYS(ScaledSum)

}  // namespace bt
