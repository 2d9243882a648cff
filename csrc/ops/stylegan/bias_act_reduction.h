#pragma once
#include "host/reduction_functor.h"
#include "ops/stylegan/bias_act.h"

namespace bt {

// BiasActBackward on (grad, x) with the bias as the constant, and the sum of its results before they are rounded.
struct BiasActSums {
  BT_CONST int kInputs = 2, kConstants = 1, kOutputs = 1, kResults = 1, kPasses = 1, kStyle = kPlain;
  static BT_FN constexpr int terms(int) { return 1; }
  BT_VISIT { e.term[0] = e.out[0] = pulled(args, e.in[0], e.in[1] + line.given[0]); }
  BT_SETTLE { results_are_totals<1>(pass == 1, line); }
};
BT_LINES_BOTH_WAYS(BiasActSums)

}  // namespace bt
