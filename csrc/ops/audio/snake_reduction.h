// A slice is one channel of one signal, whose SnakeConstants are worked out once and kept as the state.
#pragma once
#include "host/reduction_functor.h"
#include "ops/audio/snake.h"

namespace bt {

template <typename V, typename State>
BT_FN void store_snake_constants(V alpha, V beta, BT_LOCAL State& state) {
  const math::SnakeConstants<V> c = math::snake_constants(alpha, beta);
  state = {c.rate.high, c.rate.low, c.inverse_beta, c.alpha_over_beta};
}

template <typename V, typename State>
BT_FN math::SnakeConstants<V> load_snake_constants(BT_LOCAL const State& state) {
  return {{state.rate_high, state.rate_low}, state.inverse_beta, state.alpha_over_beta};
}

struct Snake {
  BT_INPUTS(x)
  BT_SLICE_INPUTS(alpha, beta)
  BT_SUMS_PER_PASS(0)
  BT_STATE(rate_high, rate_low, inverse_beta, alpha_over_beta)
  BT_OUTPUTS(y)
  BT_EACH_ELEMENT { out.y = math::snake(in.x, load_snake_constants<V>(state)); }
  BT_BETWEEN_PASSES {
    if (passes_done == 0) store_snake_constants(slice.alpha, slice.beta, state);
  }
};
BT_REDUCTION_BOTH_WAYS(Snake)

// With `tied`, alpha serves as beta too.
struct SnakeBackward {
  BT_INPUTS(grad, x)
  BT_SLICE_INPUTS(alpha, beta)
  BT_MODES(tied)
  BT_SUMS(for_alpha, for_beta)
  BT_SUMS_PER_PASS(2)
  BT_STATE(rate_high, rate_low, inverse_beta, alpha_over_beta)
  BT_OUTPUTS(grad_x)
  BT_RESULTS(grad_alpha, grad_beta)
  BT_EACH_ELEMENT {
    const math::SnakeGradients<V> g = math::snake_gradients(in.grad, in.x, load_snake_constants<V>(state));
    out.grad_x = g.x;
    term.for_alpha = g.alpha;
    term.for_beta = g.beta;
  }
  BT_BETWEEN_PASSES {
    if (passes_done == 0) return store_snake_constants(slice.alpha, slice.beta, state);
    const math::SnakeGradients<V> g =
        math::snake_totals(total.for_alpha, total.for_beta, state.inverse_beta, mode.tied != 0);
    result = {g.alpha, g.beta};
  }
};
BT_REDUCTION_BOTH_WAYS(SnakeBackward)

}  // namespace bt
