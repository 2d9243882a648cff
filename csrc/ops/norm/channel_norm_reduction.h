// Group norm and batch norm. A slice is one channel of one sample. A set is the slices that share a mean and a
// variance: a group of a sample, or a channel of the batch. ops/norm/moments.h explains `centre` and `residual`.
//
//   n = (x - mean) rstd     y = activation(n weight + bias)     g = grad activation'(n weight + bias)
#pragma once
#include "common/activation.h"
#include "host/reduction_functor.h"
#include "ops/norm/moments.h"

namespace bt {

// The partial statistics of one chunk of a slice.
struct Moments {
  BT_INPUTS(x)
  BT_SUMS(x, distance, square)
  BT_SUMS_PER_PASS(1, 2)
  BT_STATE(centre)
  BT_RESULTS(centre, sum_of_distances, sum_of_squares, count)
  BT_EACH_ELEMENT { set_moment_terms(pass, in.x, state, term); }
  BT_BETWEEN_PASSES {
    if (passes_done == 1) state.centre = total.x / length;
    if (passes_done == 2) result = {state.centre, total.distance, total.square, length};
  }
};
BT_REDUCTION_BOTH_WAYS(Moments)

// A set's statistics, from the Moments of its chunks, which are the elements here. With e = a chunk's centre less the
// set's, its sums become sum_of_distances + count e, and sum_of_squares + e (2 sum_of_distances + count e).
// The result's `residual` is what rounding took from the mean.
struct MergeMoments {
  BT_INPUTS(centre, sum_of_distances, sum_of_squares, count)
  BT_SUMS(weighted_centre, count, distance, square)
  BT_SUMS_PER_PASS(2, 2)
  BT_STATE(centre)
  BT_RESULTS(mean, variance, residual)
  BT_EACH_ELEMENT {
    if (pass == 0) {
      term.weighted_centre = in.count * in.centre;
      term.count = in.count;
    } else {
      const V e = in.centre - state.centre;
      term.distance = math::fma(in.count, e, in.sum_of_distances);
      term.square = math::fma(e, term.distance + in.sum_of_distances, in.sum_of_squares);
    }
  }
  BT_BETWEEN_PASSES {
    if (passes_done == 1) state.centre = total.weighted_centre / total.count;
    if (passes_done != 2) return;
    const V residual = total.distance / total.count;
    result.mean = state.centre + residual;
    result.variance = variance_of(residual, total.square, total.count);
    result.residual = state.centre - result.mean + residual;
  }
};
BT_REDUCTION(MergeMoments)

template <typename V, typename SliceInputs, typename State>
BT_FN void set_rstd_and_shift(BT_LOCAL const SliceInputs& slice, V eps, BT_LOCAL State& state) {
  state.rstd = math::rsqrt(slice.variance + eps);
  state.shift = V(0) - slice.residual * state.rstd;
}

// g.
template <typename V, typename SliceInputs>
BT_FN V grad_before_activation(V grad, V n, BT_LOCAL const SliceInputs& slice, int activation) {
  if (activation == kIdentity) return grad;
  return grad * math::activation_derivative(Activation(activation), 1, math::fma(n, slice.weight, slice.bias));
}

struct ChannelNorm {
  BT_CONST int kUsualModes = 1 << kIdentity | 1 << kSilu;
  BT_INPUTS(x)
  BT_SLICE_INPUTS(mean, variance, residual, weight, bias)
  BT_SCALARS(eps)
  BT_MODES(activation)
  BT_SUMS_PER_PASS(0)
  BT_STATE(rstd, shift)
  BT_OUTPUTS(y)
  BT_EACH_ELEMENT {
    const V n = normalized(in.x, slice.mean, state.rstd, state.shift);
    out.y = math::activate(Activation(mode.activation), math::fma(n, slice.weight, slice.bias));
  }
  BT_BETWEEN_PASSES {
    if (passes_done == 0) set_rstd_and_shift(slice, scalar.eps, state);
  }
};
BT_REDUCTION_BOTH_WAYS(ChannelNorm)

// A slice's share of grad_weight = sum(g n) and grad_bias = sum(g). Where the statistics are constants, as at
// inference, grad_x = g weight rstd needs no sum, and is written on the way.
template <bool kConstantStatistics>
struct ChannelNormSums {
  BT_CONST int kUsualModes = kConstantStatistics ? 1 << kIdentity : 1 << kIdentity | 1 << kSilu;
  BT_INPUTS(x, grad)
  BT_SLICE_INPUTS(mean, variance, residual, weight, bias)
  BT_SCALARS(eps)
  BT_MODES(activation)
  BT_SUMS(g_times_n, g)
  BT_SUMS_PER_PASS(2)
  BT_STATE(rstd, shift)
  BT_FIRST_OUTPUTS(kConstantStatistics ? 1 : 0, grad_x)
  BT_RESULTS(grad_weight, grad_bias)
  BT_EACH_ELEMENT {
    const V n = normalized(in.x, slice.mean, state.rstd, state.shift);
    term.g = grad_before_activation(in.grad, n, slice, mode.activation);
    term.g_times_n = term.g * n;
    if (kConstantStatistics) out.grad_x = term.g * slice.weight * state.rstd;
  }
  BT_BETWEEN_PASSES {
    if (passes_done == 0) set_rstd_and_shift(slice, scalar.eps, state);
    if (passes_done == 1) result = {total.g_times_n, total.g};
  }
};
BT_REDUCTION_BOTH_WAYS(ChannelNormSums<false>)
BT_REDUCTION_BOTH_WAYS(ChannelNormSums<true>)

// The part of grad_x that flows through a set's mean and variance is slope n + intercept. Over its m elements,
//
//   slope = (2 grad_variance / rstd - rstd sum(weight g n)) / m     intercept = (grad_mean - rstd sum(weight g)) / m
//
// Here the elements are the set's channels, each with its ChannelNormSums.
struct StatisticsBackward {
  BT_INPUTS(g_times_n, g, weight)
  BT_SLICE_INPUTS(variance, grad_mean, grad_variance)
  BT_SCALARS(eps, inverse_m)
  BT_SUMS(weighted_g_times_n, weighted_g)
  BT_SUMS_PER_PASS(2)
  BT_RESULTS(slope, intercept)
  BT_EACH_ELEMENT {
    term.weighted_g_times_n = in.g_times_n * in.weight;
    term.weighted_g = in.g * in.weight;
  }
  BT_BETWEEN_PASSES {
    if (passes_done != 1) return;
    const V rstd = math::rsqrt(slice.variance + scalar.eps);
    result.slope = (V(2) * slice.grad_variance / rstd - rstd * total.weighted_g_times_n) * scalar.inverse_m;
    result.intercept = (slice.grad_mean - rstd * total.weighted_g) * scalar.inverse_m;
  }
};
BT_REDUCTION(StatisticsBackward)

// grad_x = g weight rstd + slope n + intercept.
struct ChannelNormBackward {
  BT_CONST int kUsualModes = 1 << kIdentity | 1 << kSilu;
  BT_INPUTS(x, grad)
  BT_SLICE_INPUTS(mean, variance, residual, weight, bias, slope, intercept)
  BT_SCALARS(eps)
  BT_MODES(activation)
  BT_SUMS_PER_PASS(0)
  BT_STATE(rstd, shift)
  BT_OUTPUTS(grad_x)
  BT_EACH_ELEMENT {
    const V n = normalized(in.x, slice.mean, state.rstd, state.shift);
    const V g = grad_before_activation(in.grad, n, slice, mode.activation);
    out.grad_x = math::fma(g * slice.weight, state.rstd, math::fma(n, slice.slope, slice.intercept));
  }
  BT_BETWEEN_PASSES {
    if (passes_done == 0) set_rstd_and_shift(slice, scalar.eps, state);
  }
};
BT_REDUCTION_BOTH_WAYS(ChannelNormBackward)

}  // namespace bt
