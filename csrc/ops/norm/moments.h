// A mean and a variance that stay accurate for values far from zero. A first pass gives `centre`, the mean as far as
// rounding allows. A second adds up the distances x - centre, which are exact, and their squares. Then
//
//   residual = mean(distance)     mean = centre + residual     variance = mean(distance^2) - residual^2
#pragma once
#include "common/vec_math.h"

namespace bt {

// For a functor whose sums start with (x, distance, square), in passes of one and two, and whose state has `centre`.
template <typename V, typename State, typename Sums>
BT_FN void set_moment_terms(int pass, V x, BT_LOCAL const State& state, BT_LOCAL Sums& term) {
  if (pass == 0) term.x = x;
  if (pass != 1) return;
  term.distance = x - state.centre;
  term.square = term.distance * term.distance;
}

template <typename V>
BT_FN V variance_of(V residual, V sum_of_squares, V count) {
  return math::at_least(sum_of_squares / count - residual * residual, V(0));
}

// (x - mean) rstd, where shift = -residual rstd.
template <typename V>
BT_FN V normalized(V x, V centre, V rstd, V shift) {
  return math::fma(x - centre, rstd, shift);
}

}  // namespace bt
