// A slice is a row. ops/norm/moments.h explains `centre`, `residual` and `shift`.
#pragma once
#include "host/dense_functor.h"
#include "host/reduction_functor.h"
#include "ops/norm/moments.h"

namespace bt {

template <typename V, typename Sums, typename State>
BT_FN void update_statistics(int passes_done, V length, V eps, BT_LOCAL const Sums& total, BT_LOCAL State& state) {
  if (passes_done == 1) state.centre = total.x / length;
  if (passes_done != 2) return;
  const V residual = total.distance / length;
  state.rstd = math::rsqrt(variance_of(residual, total.square, length) + eps);
  state.shift = V(0) - residual * state.rstd;
}

// y = (x - mean) rstd weight + bias.
struct LayerNorm {
  BT_INPUTS(x, weight, bias)
  BT_SCALARS(eps)
  BT_SUMS(x, distance, square)
  BT_SUMS_PER_PASS(1, 2, 0)
  BT_STATE(centre, rstd, shift)
  BT_OUTPUTS(y)
  BT_EACH_ELEMENT {
    set_moment_terms(pass, in.x, state, term);
    if (pass == 2) out.y = math::fma(normalized(in.x, state.centre, state.rstd, state.shift), in.weight, in.bias);
  }
  BT_BETWEEN_PASSES { update_statistics(passes_done, length, scalar.eps, total, state); }
};
BT_REDUCTION(LayerNorm)
BT_DENSE_REDUCTION(LayerNorm, 0b110)

// With n = (x - mean) rstd and h = grad weight:  grad_x = rstd (h - mean(h) - n mean(h n)).
// The results are for LayerNormSums.
struct LayerNormBackward {
  BT_INPUTS(x, weight, grad)
  BT_SCALARS(eps)
  BT_SUMS(x, distance, square, h, h_times_distance)
  BT_SUMS_PER_PASS(1, 4, 0)
  BT_STATE(centre, rstd, shift, mean_h, mean_hn)
  BT_OUTPUTS(grad_x)
  BT_RESULTS(centre, rstd, shift)
  BT_EACH_ELEMENT {
    const V h = in.grad * in.weight;
    set_moment_terms(pass, in.x, state, term);
    if (pass == 1) {
      term.h = h;
      term.h_times_distance = h * term.distance;
    } else if (pass == 2) {
      const V n = normalized(in.x, state.centre, state.rstd, state.shift);
      out.grad_x = state.rstd * (h - math::fma(n, state.mean_hn, state.mean_h));
    }
  }
  BT_BETWEEN_PASSES {
    update_statistics(passes_done, length, scalar.eps, total, state);
    if (passes_done != 2) return;
    state.mean_hn = math::fma(total.h_times_distance, state.rstd, total.h * state.shift) / length;
    state.mean_h = total.h / length;
    result = {state.centre, state.rstd, state.shift};
  }
};
BT_REDUCTION(LayerNormBackward)
BT_DENSE_REDUCTION(LayerNormBackward, 0b010)

// grad_weight = sum(grad n) and grad_bias = sum(grad). Here a slice is a column, so the statistics vary along it.
struct LayerNormSums {
  BT_INPUTS(x, grad, centre, rstd, shift)
  BT_SUMS(grad_times_n, grad)
  BT_SUMS_PER_PASS(2)
  BT_RESULTS(grad_weight, grad_bias)
  BT_EACH_ELEMENT {
    term.grad_times_n = in.grad * normalized(in.x, in.centre, in.rstd, in.shift);
    term.grad = in.grad;
  }
  BT_BETWEEN_PASSES {
    if (passes_done == 1) result = {total.grad_times_n, total.grad};
  }
};
BT_REDUCTION_BOTH_WAYS(LayerNormSums)

}  // namespace bt
