#pragma once
#include "host/reduction_functor.h"

namespace bt {

// A slice is one feature of a token's choices.
struct WeightedSum {
  BT_INPUTS(x, weight)
  BT_SUMS(product)
  BT_SUMS_PER_PASS(1)
  BT_RESULTS(y)
  BT_EACH_ELEMENT { term.product = in.x * in.weight; }
  BT_BETWEEN_PASSES {
    if (passes_done == 1) result.y = total.product;
  }
};
BT_REDUCTION_BOTH_WAYS(WeightedSum)

}  // namespace bt
