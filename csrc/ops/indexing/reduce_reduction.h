#pragma once
#include "host/reduction_functor.h"

namespace bt {

struct CountAbove {
  BT_INPUTS(x)
  BT_SCALARS(low, high)
  BT_SUMS(above_low, above_high)
  BT_SUMS_PER_PASS(2)
  BT_RESULTS(above_low, above_high)
  BT_EACH_ELEMENT {
    term.above_low = math::select(in.x > scalar.low, V(1), V(0));
    term.above_high = math::select(in.x > scalar.high, V(1), V(0));
  }
  BT_BETWEEN_PASSES {
    if (passes_done == 1) result = {total.above_low, total.above_high};
  }
};
BT_REDUCTION(CountAbove)

// The mean of the `count` elements that the mask keeps, or 0 if there are none.
struct MaskedMean {
  BT_INPUTS(x, mask)
  BT_SLICE_INPUTS(count)
  BT_SUMS(x)
  BT_SUMS_PER_PASS(1)
  BT_RESULTS(mean)
  BT_EACH_ELEMENT { term.x = where(in.mask, in.x, V(0)); }
  BT_BETWEEN_PASSES {
    if (passes_done == 1) result.mean = total.x / math::at_least(slice.count, V(1));
  }
};
BT_REDUCTION_BOTH_WAYS(MaskedMean)

}  // namespace bt
