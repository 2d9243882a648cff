// Means are found in two steps, so that values far from zero lose nothing: a first `centre`, and then the mean of the
// exact distances from it, `low`.
#pragma once
#include "common/activation.h"
#include "host/reduction_functor.h"

namespace bt {

// From the sums of the distances and of their squares.
template <typename V>
BT_FN V variance_of(V low, V squares, V count) {
  return math::at_least(squares / count - low * low, V(0));
}

// (x - centre - low) rstd, where `shift` is -low rstd.
template <typename V>
BT_FN V standardised(V x, V centre, V rstd, V shift) {
  return math::fma(x - centre, rstd, shift);
}

// Leaves the centre, rstd and shift in `held`.
template <typename V>
BT_FN void settle_moments(int pass, BT_LOCAL Line<V>& line, V eps) {
  if (pass == 1) line.held[0] = line.total[0] / line.length;
  if (pass != 2) return;
  const V low = line.total[0] / line.length;
  line.held[1] = math::rsqrt(variance_of(low, line.total[1], line.length) + eps);
  line.held[2] = V(0) - low * line.held[1];
}

template <typename V>
BT_FN void visit_moments(int pass, BT_LOCAL const Line<V>& line, BT_LOCAL Element<V>& e) {
  e.term[0] = pass == 0 ? e.in[0] : e.in[0] - line.held[0];
  e.term[1] = e.term[0] * e.term[0];
}

// (x, weight, bias). The scalar is eps.
struct LayerNorm {
  BT_CONST int kInputs = 3, kConstants = 0, kOutputs = 1, kResults = 0, kPasses = 3, kStyle = kPlain;
  static BT_FN constexpr int terms(int pass) { return pass < 2 ? pass + 1 : 0; }
  BT_VISIT {
    if (pass < 2) return visit_moments(pass, line, e);
    e.out[0] = math::fma(standardised(e.in[0], line.held[0], line.held[1], line.held[2]), e.in[1], e.in[2]);
  }
  BT_SETTLE { settle_moments(pass, line, args.scalar[0]); }
};
BT_LINES(LayerNorm)

// (x, weight, grad). With n the standardised x and h = grad weight, x's gradient is rstd (h - mean(h) - n mean(h n)).
// The results are the centre, rstd and shift.
struct LayerNormBackward {
  BT_CONST int kInputs = 3, kConstants = 0, kOutputs = 1, kResults = 3, kPasses = 3, kStyle = kPlain;
  static BT_FN constexpr int terms(int pass) { return pass == 0 ? 1 : pass == 1 ? 4 : 0; }
  BT_VISIT {
    const V h = e.in[2] * e.in[1];
    if (pass < 2) {
      visit_moments(pass, line, e);
      e.term[2] = h;
      e.term[3] = h * e.term[0];
    } else {
      const V n = standardised(e.in[0], line.held[0], line.held[1], line.held[2]);
      e.out[0] = line.held[1] * (h - math::fma(n, line.total[3], line.total[2]));
    }
  }
  BT_SETTLE {
    settle_moments(pass, line, args.scalar[0]);
    if (pass != 2) return;
    line.total[3] = math::fma(line.total[3], line.held[1], line.total[2] * line.held[2]) / line.length;
    line.total[2] = line.total[2] / line.length;
    BT_UNROLL
    for (int k = 0; k < 3; ++k) line.result[k] = line.held[k];
  }
};
BT_LINES(LayerNormBackward)

// (x, grad, centre, rstd, shift), down the rows, to the gradients of the weight and the bias.
struct LayerNormSums {
  BT_CONST int kInputs = 5, kConstants = 0, kOutputs = 0, kResults = 2, kPasses = 1, kStyle = kPlain;
  static BT_FN constexpr int terms(int) { return 2; }
  BT_VISIT {
    e.term[0] = e.in[1] * standardised(e.in[0], e.in[2], e.in[3], e.in[4]);
    e.term[1] = e.in[1];
  }
  BT_SETTLE { results_are_totals<2>(pass == 1, line); }
};
BT_LINES_BOTH_WAYS(LayerNormSums)

// x / max(|x|, eps). The scalar is 1 / eps.
struct UnitLength {
  BT_CONST int kInputs = 1, kConstants = 0, kOutputs = 1, kResults = 0, kPasses = 2, kStyle = kPlain;
  static BT_FN constexpr int terms(int pass) { return pass == 0; }
  BT_VISIT {
    if (pass == 0) e.term[0] = e.in[0] * e.in[0];
    if (pass == 1) e.out[0] = e.in[0] * line.held[0];
  }
  BT_SETTLE {
    if (pass == 1) line.held[0] = math::at_most(math::rsqrt(line.total[0]), args.scalar[0]);
  }
};
BT_LINES_BOTH_WAYS(UnitLength)

// (x, grad).
struct UnitLengthBackward {
  BT_CONST int kInputs = 2, kConstants = 0, kOutputs = 1, kResults = 0, kPasses = 2, kStyle = kPlain;
  static BT_FN constexpr int terms(int pass) { return pass == 0 ? 2 : 0; }
  BT_VISIT {
    e.term[0] = e.in[0] * e.in[0];
    e.term[1] = e.in[0] * e.in[1];
    if (pass == 1) e.out[0] = line.held[0] * (e.in[1] - e.in[0] * line.held[1]);
  }
  BT_SETTLE {
    if (pass != 1) return;
    const V inverse = math::rsqrt(line.total[0]);
    line.held[0] = math::at_most(inverse, args.scalar[0]);
    line.held[1] = math::select(inverse > args.scalar[0], V(0), line.total[1] * inverse * inverse);
  }
};
BT_LINES_BOTH_WAYS(UnitLengthBackward)

// In the channel norms a line is one channel of one sample, and a set is the lines that share their statistics.

// To a chunk's centre, the sums of its distances and of their squares, and its length.
struct Moments {
  BT_CONST int kInputs = 1, kConstants = 0, kOutputs = 0, kResults = 4, kPasses = 2, kStyle = kPlain;
  static BT_FN constexpr int terms(int pass) { return pass + 1; }
  BT_VISIT { visit_moments(pass, line, e); }
  BT_SETTLE {
    if (pass == 1) line.held[0] = line.total[0] / line.length;
    if (pass != 2) return;
    line.result[0] = line.held[0];
    line.result[1] = line.total[0];
    line.result[2] = line.total[1];
    line.result[3] = line.length;
  }
};
BT_LINES_BOTH_WAYS(Moments)

// Those four, of a set's chunks, to its mean, its variance, and what the mean's rounding left out.
struct MergeMoments {
  BT_CONST int kInputs = 4, kConstants = 0, kOutputs = 0, kResults = 3, kPasses = 2, kStyle = kPlain;
  static BT_FN constexpr int terms(int) { return 2; }
  BT_VISIT {
    const V apart = pass == 0 ? e.in[0] : e.in[0] - line.held[0];
    e.term[0] = pass == 0 ? e.in[3] * apart : math::fma(e.in[3], apart, e.in[1]);
    e.term[1] = pass == 0 ? e.in[3] : math::fma(apart, e.term[0] + e.in[1], e.in[2]);
  }
  BT_SETTLE {
    if (pass == 1) {
      line.held[0] = line.total[0] / line.total[1];
      line.held[1] = line.total[1];
    } else if (pass == 2) {
      const V low = line.total[0] / line.held[1];
      line.result[0] = line.held[0] + low;
      line.result[1] = variance_of(low, line.total[1], line.held[1]);
      line.result[2] = line.held[0] - line.result[0] + low;
    }
  }
};
BT_LINES(MergeMoments)

// The next four have the constants (mean, variance, low, weight, bias), the scalar eps, and an activation for a mode.
template <typename V>
BT_FN void settle_channel(int pass, BT_LOCAL Line<V>& line, BT_LOCAL const Arguments<V>& args) {
  if (pass != 0) return;
  line.held[0] = math::rsqrt(line.given[1] + args.scalar[0]);
  line.held[1] = V(0) - line.given[2] * line.held[0];
}

template <typename V>
BT_FN V standardised(V x, BT_LOCAL const Line<V>& line) {
  return standardised(x, line.given[0], line.held[0], line.held[1]);
}

// The gradient of the activation's argument.
template <typename V>
BT_FN V through_activation(V grad, V n, BT_LOCAL const Line<V>& line, int activation) {
  if (activation == kIdentity) return grad;
  return grad * math::activation_derivative(Activation(activation), 1, math::fma(n, line.given[3], line.given[4]));
}

struct ChannelNorm {
  BT_CONST int kUsualModes = 1 << kIdentity | 1 << kSilu;
  BT_CONST int kInputs = 1, kConstants = 5, kOutputs = 1, kResults = 0, kPasses = 1, kStyle = kPlain;
  static BT_FN constexpr int terms(int) { return 0; }
  BT_VISIT {
    e.out[0] =
        math::activate(Activation(args.mode[0]), math::fma(standardised(e.in[0], line), line.given[3], line.given[4]));
  }
  BT_SETTLE { settle_channel(pass, line, args); }
};
BT_LINES_BOTH_WAYS(ChannelNorm)

// (x, grad), to a line's share of the gradients of the weight and the bias.
struct ChannelSums {
  BT_CONST int kUsualModes = 1 << kIdentity | 1 << kSilu;
  BT_CONST int kInputs = 2, kConstants = 5, kOutputs = 0, kResults = 2, kPasses = 1, kStyle = kPlain;
  static BT_FN constexpr int terms(int) { return 2; }
  BT_VISIT {
    const V n = standardised(e.in[0], line);
    e.term[1] = through_activation(e.in[1], n, line, args.mode[0]);
    e.term[0] = e.term[1] * n;
  }
  BT_SETTLE {
    settle_channel(pass, line, args);
    results_are_totals<2>(pass == 1, line);
  }
};
BT_LINES_BOTH_WAYS(ChannelSums)

// The same for statistics that were given. The gradient of x then needs no sum, so it is written on the way.
struct GivenNormBackward {
  BT_CONST int kUsualModes = 1 << kIdentity;
  BT_CONST int kInputs = 2, kConstants = 5, kOutputs = 1, kResults = 2, kPasses = 1, kStyle = kPlain;
  static BT_FN constexpr int terms(int) { return 2; }
  BT_VISIT {
    ChannelSums::visit(pass, line, e, args);
    e.out[0] = e.term[1] * line.given[3] * line.held[0];
  }
  BT_SETTLE { ChannelSums::settle(pass, line, args); }
};
BT_LINES_BOTH_WAYS(GivenNormBackward)

// (x, grad), with two more constants: what the statistics add to the gradient is the first times n, plus the second.
struct ChannelNormBackward {
  BT_CONST int kUsualModes = 1 << kIdentity | 1 << kSilu;
  BT_CONST int kInputs = 2, kConstants = 7, kOutputs = 1, kResults = 0, kPasses = 1, kStyle = kPlain;
  static BT_FN constexpr int terms(int) { return 0; }
  BT_VISIT {
    const V n = standardised(e.in[0], line), direct = through_activation(e.in[1], n, line, args.mode[0]);
    e.out[0] = math::fma(direct * line.given[3], line.held[0], math::fma(n, line.given[5], line.given[6]));
  }
  BT_SETTLE { settle_channel(pass, line, args); }
};
BT_LINES_BOTH_WAYS(ChannelNormBackward)

// A set's two sums and weights, to those two constants. Its own are the variance, and the gradients of the mean and the
// variance. The scalars are eps, and one over the set's elements.
struct MergeSums {
  BT_CONST int kInputs = 3, kConstants = 3, kOutputs = 0, kResults = 2, kPasses = 1, kStyle = kPlain;
  static BT_FN constexpr int terms(int) { return 2; }
  BT_VISIT {
    e.term[0] = e.in[0] * e.in[2];
    e.term[1] = e.in[1] * e.in[2];
  }
  BT_SETTLE {
    if (pass != 1) return;
    const V rstd = math::rsqrt(line.given[0] + args.scalar[0]);
    line.result[0] = (V(2) * line.given[2] / rstd - rstd * line.total[0]) * args.scalar[1];
    line.result[1] = (line.given[1] - rstd * line.total[1]) * args.scalar[1];
  }
};
BT_LINES(MergeSums)

}  // namespace bt
