// Cross-entropy. Let t be the target probabilities of the n entries that the mask keeps, and s the smoothing:
//
//   d = x - max(x)     z = sum(exp(d))     t' = (1 - s) t + s / n     loss = sum(t' (log z - d))
#pragma once
#include "host/dense_functor.h"
#include "host/reduction_functor.h"
#include "ops/loss/softmax_reduction.h"

namespace bt {

// How the target is given. kOnlyClasses has neither a mask nor smoothing. The value is also how many inputs follow x.
enum Targets : int { kOnlyClasses, kClasses, kProbabilities };

// t, for the element at `position`.
template <Targets kTargets, typename V, typename Inputs>
BT_FN V target_probability(BT_LOCAL const Inputs& in, V position, V target_class) {
  const V t = kTargets == kProbabilities ? in.probability : math::select(position == target_class, V(1), V(0));
  return kTargets == kOnlyClasses ? t : where(in.mask, t, V(0));
}

// The results after the loss are for the backward: `mass` is sum(t'), and `uniform_share` is s / n.
template <Targets kTargets>
struct Xent {
  BT_CONST int kOptions = kFirstSumIsMax | kUsesPosition;
  BT_FIRST_INPUTS(1 + kTargets, x, mask, probability)
  BT_SLICE_INPUTS(target_class)
  BT_SCALARS(smoothing, ignore_index)
  BT_SUMS(max, z, t_times_d, t, d, n)
  BT_SUMS_PER_PASS(1, kTargets == kOnlyClasses ? 2 : 5)
  BT_STATE(shift)
  BT_RESULTS(loss, shift, z, mass, uniform_share)
  BT_EACH_ELEMENT {
    const V x = kTargets == kOnlyClasses ? in.x : where(in.mask, in.x, V(-math::infinity()));
    if (pass == 0) {
      term.max = x;
      return;
    }
    const V d = x - state.shift;
    term.z = math::exp_of_negative(d);
    if (kTargets == kOnlyClasses) {
      term.t_times_d = math::select(position == slice.target_class, d, V(0));
      return;
    }
    term.t = target_probability<kTargets>(in, position, slice.target_class);
    term.t_times_d = where(term.t, term.t * d, V(0));
    term.d = where(in.mask, d, V(0));
    term.n = in.mask;
  }
  BT_BETWEEN_PASSES {
    if (passes_done == 1) state.shift = softmax_shift(total.max);
    if (passes_done != 2) return;
    const V s = scalar.smoothing, log_z = math::log(total.z);
    V loss = log_z - total.t_times_d, mass = V(1), uniform_share = V(0);
    if (kTargets != kOnlyClasses) {
      uniform_share = s * inverse_or_zero(total.n);
      mass = math::fma(V(1) - s, total.t, s);
      loss =
          mass * log_z - where(V(1) - s, (V(1) - s) * total.t_times_d, V(0)) - where(s, uniform_share * total.d, V(0));
    }
    // A z of 0 marks a row that is ignored, or wholly masked. All its results are 0.
    const V z =
        kTargets == kProbabilities ? total.z : math::select(slice.target_class == scalar.ignore_index, V(0), total.z);
    result.loss = where(z, loss, V(0));
    result.shift = where(z, state.shift, V(0));
    result.z = z;
    result.mass = where(z, mass, V(0));
    result.uniform_share = where(z, uniform_share, V(0));
  }
};
#if defined(BT_ISA)  // a GPU has XentOfClasses
BT_REDUCTION(Xent<kOnlyClasses>)
#endif
BT_REDUCTION(Xent<kClasses>)
BT_REDUCTION(Xent<kProbabilities>)

// grad_x = grad (mass exp(d) / z - t'), and grad_t = grad (1 - s) (log z - d).
template <Targets kTargets>
struct XentBackward {
  BT_CONST int kOptions = kUsesPosition;
  BT_FIRST_INPUTS(1 + kTargets, x, mask, probability)
  BT_SLICE_INPUTS(target_class, grad, shift, z, mass, uniform_share)
  BT_SCALARS(smoothing)
  BT_SUMS_PER_PASS(0)
  BT_STATE(exp_factor, target_factor, uniform_term, log_z)
  BT_FIRST_OUTPUTS(1 + (kTargets == kProbabilities), grad_x, grad_t)
  BT_EACH_ELEMENT {
    const V d = in.x - slice.shift;
    const V is_used = kTargets == kOnlyClasses ? slice.z : where(in.mask, slice.z, V(0));
    const V t = target_probability<kTargets>(in, position, slice.target_class);
    const V target_term = math::fma(t, state.target_factor, state.uniform_term);
    out.grad_x = where(is_used, math::exp_of_negative(d) * state.exp_factor - target_term, V(0));
    if (kTargets == kProbabilities) out.grad_t = where(is_used, state.target_factor * (state.log_z - d), V(0));
  }
  BT_BETWEEN_PASSES {
    if (passes_done != 0) return;
    state.exp_factor = slice.grad * slice.mass / slice.z;
    state.target_factor = slice.grad * (V(1) - scalar.smoothing);
    state.uniform_term = slice.grad * slice.uniform_share;
    if (kTargets == kProbabilities) state.log_z = math::log(slice.z);
  }
};
BT_REDUCTION(XentBackward<kOnlyClasses>)
BT_DENSE_REDUCTION(XentBackward<kOnlyClasses>, 0)
BT_REDUCTION(XentBackward<kClasses>)
BT_REDUCTION(XentBackward<kProbabilities>)

}  // namespace bt
