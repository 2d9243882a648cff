// In the schedulers' steps a line is one sample, whose coefficients are worked out once.
#pragma once
#include "host/reduction_functor.h"

namespace bt {

// (grad, x) down the tokens, with the constant scale, to the gradients of x, the scale and the shift.
struct ModulateBackward {
  BT_CONST int kInputs = 2, kConstants = 1, kOutputs = 1, kResults = 2, kPasses = 1, kStyle = kPlain;
  static BT_FN constexpr int terms(int) { return 2; }
  BT_VISIT {
    e.term[0] = e.in[0] * e.in[1];
    e.term[1] = e.in[0];
    e.out[0] = e.in[0] * (line.given[0] + args.scalar[0]);
  }
  BT_SETTLE { results_are_totals<2>(pass == 1, line); }
};
BT_LINES_BOTH_WAYS(ModulateBackward)

// (x, eps, noise), with the constants (alpha_bar, alpha_bar_prev, sigma).
struct DdimStep {
  BT_CONST int kInputs = 3, kConstants = 3, kOutputs = 1, kResults = 0, kPasses = 1, kStyle = kPlain;
  static BT_FN constexpr int terms(int) { return 0; }
  BT_VISIT {
    e.out[0] = math::fma(line.held[0], e.in[0], math::fma(line.held[1], e.in[1], line.given[2] * e.in[2]));
  }
  BT_SETTLE {
    if (pass != 0) return;
    line.held[0] = math::sqrt(line.given[1] / line.given[0]);
    // Rounding may take the variance that is left just below zero.
    const V left = math::at_least(V(1) - line.given[1] - line.given[2] * line.given[2], V(0));
    line.held[1] = math::sqrt(left) - line.held[0] * math::sqrt(V(1) - line.given[0]);
  }
};
BT_LINES(DdimStep)

// (x, eps), with (sigma, sigma_next).
struct EulerStep {
  BT_CONST int kInputs = 2, kConstants = 2, kOutputs = 1, kResults = 0, kPasses = 1, kStyle = kPlain;
  static BT_FN constexpr int terms(int) { return 0; }
  BT_VISIT { e.out[0] = math::fma(line.given[1] - line.given[0], e.in[1], e.in[0]); }
  BT_SETTLE {}
};
BT_LINES(EulerStep)

// (x, eps, x0_prev), with sigma and the three coefficients, to the next x and x0.
struct DpmStep {
  BT_CONST int kInputs = 3, kConstants = 4, kOutputs = 2, kResults = 0, kPasses = 1, kStyle = kPlain;
  static BT_FN constexpr int terms(int) { return 0; }
  BT_VISIT {
    e.out[1] = math::fma(V(0) - line.given[0], e.in[1], e.in[0]);
    const V history = where_kept(line.given[3], line.given[3] * e.in[2], V(0));
    e.out[0] = math::fma(line.given[1], e.in[0], math::fma(line.given[2], e.out[1], history));
  }
  BT_SETTLE {}
};
BT_LINES(DpmStep)

}  // namespace bt
