// The schedulers' steps reduce nothing. A slice is one sample, so that its coefficients are worked out only once.
#pragma once
#include "host/reduction_functor.h"

namespace bt {

// x0 = (x - sqrt(1 - alpha_bar) eps) / sqrt(alpha_bar)
// x_prev = sqrt(alpha_bar_prev) x0 + sqrt(1 - alpha_bar_prev - sigma^2) eps + sigma noise
struct DdimStep {
  BT_INPUTS(x, eps, noise)
  BT_SLICE_INPUTS(alpha_bar, alpha_bar_prev, sigma)
  BT_SUMS_PER_PASS(0)
  BT_STATE(x_factor, eps_factor)
  BT_OUTPUTS(x_prev)
  BT_EACH_ELEMENT { out.x_prev = math::fma(state.x_factor, in.x, math::fma(state.eps_factor, in.eps, slice.sigma * in.noise)); }
  BT_BETWEEN_PASSES {
    if (passes_done != 0) return;
    state.x_factor = math::sqrt(slice.alpha_bar_prev / slice.alpha_bar);
    // Rounding may take this just below zero.
    const V variance = math::at_least(V(1) - slice.alpha_bar_prev - slice.sigma * slice.sigma, V(0));
    state.eps_factor = math::sqrt(variance) - state.x_factor * math::sqrt(V(1) - slice.alpha_bar);
  }
};
BT_REDUCTION(DdimStep)

struct EulerStep {
  BT_INPUTS(x, eps)
  BT_SLICE_INPUTS(sigma, sigma_next)
  BT_SUMS_PER_PASS(0)
  BT_OUTPUTS(x_next)
  BT_EACH_ELEMENT { out.x_next = math::fma(slice.sigma_next - slice.sigma, in.eps, in.x); }
  BT_BETWEEN_PASSES {}
};
BT_REDUCTION(EulerStep)

// x0 = x - sigma eps, and x_next is a weighted sum of x, x0 and x0_prev. With a factor of 0, x0_prev may hold NaN.
struct DpmStep {
  BT_INPUTS(x, eps, x0_prev)
  BT_SLICE_INPUTS(sigma, x_factor, x0_factor, x0_prev_factor)
  BT_SUMS_PER_PASS(0)
  BT_OUTPUTS(x_next, x0)
  BT_EACH_ELEMENT {
    out.x0 = math::fma(V(0) - slice.sigma, in.eps, in.x);
    const V history = where(slice.x0_prev_factor, slice.x0_prev_factor * in.x0_prev, V(0));
    out.x_next = math::fma(slice.x_factor, in.x, math::fma(slice.x0_factor, out.x0, history));
  }
  BT_BETWEEN_PASSES {}
};
BT_REDUCTION(DpmStep)

}  // namespace bt
