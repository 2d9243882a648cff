#pragma once
#include "host/reduction_functor.h"

namespace bt {

// How many are above each of the two scalars.
struct CountAbove {
  BT_CONST int kInputs = 1, kConstants = 0, kOutputs = 0, kResults = 2, kPasses = 1, kStyle = kPlain;
  static BT_FN constexpr int terms(int) { return 2; }
  BT_VISIT {
    e.term[0] = math::select(e.in[0] > args.scalar[0], V(1), V(0));
    e.term[1] = math::select(e.in[0] > args.scalar[1], V(1), V(0));
  }
  BT_SETTLE { results_are_totals<2>(pass == 1, line); }
};
BT_LINES(CountAbove)

// (x, mask). The constant is how many are kept.
struct MaskedMean {
  BT_CONST int kInputs = 2, kConstants = 1, kOutputs = 0, kResults = 1, kPasses = 1, kStyle = kPlain;
  static BT_FN constexpr int terms(int) { return 1; }
  BT_VISIT { e.term[0] = where_kept(e.in[1], e.in[0], V(0)); }
  BT_SETTLE {
    if (pass == 1) line.result[0] = line.total[0] / math::at_least(line.given[0], V(1));
  }
};
BT_LINES_BOTH_WAYS(MaskedMean)

}  // namespace bt
