#pragma once
#include "host/reduction_functor.h"

namespace bt {

// The sum, times the scalar.
struct Total {
  BT_CONST int kInputs = 1, kConstants = 0, kOutputs = 0, kResults = 1, kPasses = 1, kStyle = kPlain;
  static BT_FN constexpr int terms(int) { return 1; }
  BT_VISIT { e.term[0] = e.in[0]; }
  BT_SETTLE {
    if (pass == 1) line.result[0] = line.total[0] * args.scalar[0];
  }
};
BT_LINES_BOTH_WAYS(Total)

}  // namespace bt
