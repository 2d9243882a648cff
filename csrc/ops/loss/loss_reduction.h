#pragma once
#include "common/activation.h"
#include "host/reduction_functor.h"

namespace bt {

// A line with nothing above -inf gets weights of 0, not NaN.
template <typename V>
BT_FN V usable_peak(V peak) {
  return math::select(peak == V(-math::infinity()), V(0), peak);
}

template <typename V>
BT_FN V inverse_or_zero(V total) {
  return math::select(total == V(0), V(0), V(1) / total);
}

// (x, mask).
template <bool kMasked>
struct Softmax {
  BT_CONST int kInputs = 1 + kMasked, kConstants = 0, kOutputs = 1, kResults = 0, kPasses = 3,
               kStyle = kPeakFirst | kKeeps;
  BT_CONST bool kLight = !kMasked;
  static BT_FN constexpr int terms(int pass) { return pass < 2; }
  BT_VISIT {
    const V x = kMasked ? where_kept(e.in[1], e.in[0], V(-math::infinity())) : e.in[0];
    if (pass == 0) e.term[0] = x;
    if (pass == 1) e.term[0] = e.kept = math::exp_of_negative(x - line.held[0]);
    if (pass == 2) e.out[0] = kept_or(e.kept, math::exp_of_negative(x - line.held[0])) * line.held[1];
  }
  BT_SETTLE {
    if (pass == 1) line.held[0] = usable_peak(line.total[0]);
    if (pass == 2) line.held[1] = inverse_or_zero(line.total[0]);
  }
};
BT_LINES(Softmax<false>)
BT_LINES(Softmax<true>)

// (y, grad). Where the weight is 0, its gradient may be NaN.
struct SoftmaxBackward {
  BT_CONST int kInputs = 2, kConstants = 0, kOutputs = 1, kResults = 0, kPasses = 2, kStyle = kPlain;
  BT_CONST bool kLight = true;
  static BT_FN constexpr int terms(int pass) { return pass == 0; }
  BT_VISIT {
    if (pass == 0) e.term[0] = where_kept(e.in[0], e.in[0] * e.in[1], V(0));
    if (pass == 1) e.out[0] = where_kept(e.in[0], e.in[0] * (e.in[1] - line.total[0]), V(0));
  }
  BT_SETTLE {}
};
BT_LINES(SoftmaxBackward)

// Cross-entropy. With t the targets of the n kept entries and s the smoothing, t' = (1 - s) t + s / n, and the loss is
// the sum of t' (log Z - d), where d = x - peak and Z is the sum of exp(d). The inputs are (x, mask, probabilities),
// and the first constant is the class. The scalars are s, and the class to ignore.
enum Targets : int { kOnlyClasses, kClasses, kProbabilities };  // the first has neither a mask nor smoothing

template <Targets kTargets, typename V>
BT_FN V target_of(BT_LOCAL const Line<V>& line, BT_LOCAL const Element<V>& e) {
  const V t = kTargets == kProbabilities ? e.in[2] : math::select(e.position == line.given[0], V(1), V(0));
  return kTargets == kOnlyClasses ? t : where_kept(e.in[1], t, V(0));
}

// The results are the loss, and for the backward the peak, Z, the sum of t', and s / n.
template <Targets kTargets>
struct Xent {
  BT_CONST int kInputs = 1 + kTargets, kConstants = 1, kOutputs = 0, kResults = 5, kPasses = 2,
               kStyle = kPeakFirst | kCounts;
  static BT_FN constexpr int terms(int pass) { return pass == 0 ? 1 : kTargets == kOnlyClasses ? 2 : 5; }
  BT_VISIT {
    const V x = kTargets == kOnlyClasses ? e.in[0] : where_kept(e.in[1], e.in[0], V(-math::infinity()));
    e.term[0] = x;
    if (pass == 0) return;
    const V d = x - line.held[0], t = target_of<kTargets>(line, e);
    e.term[0] = math::exp_of_negative(d);
    e.term[1] =
        kTargets == kOnlyClasses ? math::select(e.position == line.given[0], d, V(0)) : where_kept(t, t * d, V(0));
    if (kTargets == kOnlyClasses) return;
    e.term[2] = t;
    e.term[3] = where_kept(e.in[1], d, V(0));
    e.term[4] = e.in[1];
  }
  BT_SETTLE {
    if (pass == 1) line.held[0] = usable_peak(line.total[0]);
    if (pass != 2) return;
    const V s = args.scalar[0], log_total = math::log(line.total[0]);
    V loss = log_total - line.total[1], mass = V(1), spread = V(0);
    if (kTargets != kOnlyClasses) {
      spread = s * inverse_or_zero(line.total[4]);
      mass = math::fma(V(1) - s, line.total[2], s);
      loss = mass * log_total - where_kept(V(1) - s, (V(1) - s) * line.total[1], V(0)) -
             where_kept(s, spread * line.total[3], V(0));
    }
    // A row that is ignored, or has nothing in it, has a Z of 0.
    const V total =
        kTargets == kProbabilities ? line.total[0] : math::select(line.given[0] == args.scalar[1], V(0), line.total[0]);
    line.result[0] = where_kept(total, loss, V(0));
    line.result[1] = where_kept(total, line.held[0], V(0));
    line.result[2] = total;
    line.result[3] = where_kept(total, mass, V(0));
    line.result[4] = where_kept(total, spread, V(0));
  }
};
BT_LINES(Xent<kOnlyClasses>)
BT_LINES(Xent<kClasses>)
BT_LINES(Xent<kProbabilities>)

// The constants are the class, the loss's gradient, and those four. The outputs are the gradients of x and of t.
template <Targets kTargets>
struct XentBackward {
  BT_CONST int kInputs = 1 + kTargets, kConstants = 6, kOutputs = 1 + (kTargets == kProbabilities), kResults = 0,
               kPasses = 1, kStyle = kCounts;
  static BT_FN constexpr int terms(int) { return 0; }
  BT_VISIT {
    const V d = e.in[0] - line.given[2],
            counts = kTargets == kOnlyClasses ? line.given[3] : where_kept(e.in[1], line.given[3], V(0));
    const V pull = math::fma(target_of<kTargets>(line, e), line.held[1], line.held[2]);
    e.out[0] = where_kept(counts, math::exp_of_negative(d) * line.held[0] - pull, V(0));
    if (kTargets == kProbabilities) e.out[1] = where_kept(counts, line.held[1] * (line.held[3] - d), V(0));
  }
  BT_SETTLE {
    if (pass != 0) return;
    line.held[0] = line.given[1] * line.given[4] / line.given[3];
    line.held[1] = line.given[1] * (V(1) - args.scalar[0]);
    line.held[2] = line.given[1] * line.given[5];
    if (kTargets == kProbabilities) line.held[3] = math::log(line.given[3]);
  }
};
BT_LINES(XentBackward<kOnlyClasses>)
BT_LINES(XentBackward<kClasses>)
BT_LINES(XentBackward<kProbabilities>)

// (prediction, target), to the sum of their squared distances times the scalar.
struct SquaredDistance {
  BT_CONST int kInputs = 2, kConstants = 0, kOutputs = 0, kResults = 1, kPasses = 1, kStyle = kPlain;
  static BT_FN constexpr int terms(int) { return 1; }
  BT_VISIT { e.term[0] = (e.in[0] - e.in[1]) * (e.in[0] - e.in[1]); }
  BT_SETTLE {
    if (pass == 1) line.result[0] = line.total[0] * args.scalar[0];
  }
};
BT_LINES(SquaredDistance)

// softplus(x) and softplus(-x), which share log(1 + exp(-|x|)).
template <typename V>
struct Softplus {
  V up, down;
};

template <typename V>
BT_FN Softplus<V> softplus(V x) {
  const V small = math::exp_of_negative(V(0) - math::abs(x)), sum = V(1) + small;
  const V shared = math::log(sum) + (small - (sum - V(1)));  // the last term is what the sum's rounding lost
  return {math::at_least(x, V(0)) + shared, math::at_least(V(0) - x, V(0)) + shared};
}

// (x, target, mask). The scalar is the positives' weight.
struct Bce {
  BT_CONST int kInputs = 3, kConstants = 0, kOutputs = 0, kResults = 1, kPasses = 1, kStyle = kPlain;
  static BT_FN constexpr int terms(int) { return 1; }
  BT_VISIT {
    const Softplus<V> s = softplus(e.in[0]);
    e.term[0] = where_kept(e.in[2], math::fma(args.scalar[0] * e.in[1], s.down, (V(1) - e.in[1]) * s.up), V(0));
  }
  BT_SETTLE { results_are_totals<1>(pass == 1, line); }
};
BT_LINES(Bce)

// The constant is the loss's gradient. The output is the gradient of x, or with the mode set, of the target.
struct BceBackward {
  BT_CONST int kInputs = 3, kConstants = 1, kOutputs = 1, kResults = 0, kPasses = 1, kStyle = kPlain;
  static BT_FN constexpr int terms(int) { return 0; }
  BT_VISIT {
    if (args.mode[0]) {
      const Softplus<V> s = softplus(e.in[0]);
      e.out[0] = args.scalar[0] * s.down - s.up;
    } else {
      const math::Logistic<V> s = math::logistic(e.in[0]);
      e.out[0] = (V(1) - e.in[1]) * s.value - args.scalar[0] * e.in[1] * s.rest;
    }
    e.out[0] = where_kept(e.in[2], line.given[0] * e.out[0], V(0));
  }
  BT_SETTLE {}
};
BT_LINES(BceBackward)

}  // namespace bt
