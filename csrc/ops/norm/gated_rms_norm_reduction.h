// A slice is a group of a row. With s = silu(gate), and v = x s or x as the gate comes first or not:
//
//   rstd = rsqrt(mean(v^2) + eps);   y = x s rstd weight
#pragma once
#include "common/activation.h"
#include "host/reduction_functor.h"

namespace bt {

struct GatedRmsNorm {
  BT_CONST int kOptions = kCachesElement;
  BT_INPUTS(x, gate, weight)
  BT_SCALARS(eps)
  BT_MODES(gate_first)
  BT_SUMS(square)
  BT_SUMS_PER_PASS(1, 0)
  BT_STATE(rstd)
  BT_OUTPUTS(y)
  BT_EACH_ELEMENT {
    const V gated = in.x * math::silu(in.gate);
    if (pass == 0) {
      cached = gated;
      term.square = mode.gate_first ? gated * gated : in.x * in.x;
    }
    if (pass == 1) out.y = cached_or(cached, gated) * state.rstd * in.weight;
  }
  BT_BETWEEN_PASSES {
    if (passes_done == 1) state.rstd = math::rsqrt(total.square / length + scalar.eps);
  }
};
BT_REDUCTION(GatedRmsNorm)

// With h = grad weight, the gradient of x s is h rstd, and that of v through rstd is -v rstd^3 mean(h x s).
struct GatedRmsNormBackward {
  BT_INPUTS(x, gate, weight, grad)
  BT_SCALARS(eps)
  BT_MODES(gate_first)
  BT_SUMS(square, product)
  BT_SUMS_PER_PASS(2, 0)
  BT_STATE(rstd, projection)
  BT_OUTPUTS(grad_x, grad_gate)
  BT_RESULTS(rstd)
  BT_EACH_ELEMENT {
    const math::Logistic<V> sigmoid = math::logistic(in.gate);
    const V s = in.gate * sigmoid.value, gated = in.x * s, h = in.grad * in.weight, v = mode.gate_first ? gated : in.x;
    if (pass == 0) {
      term.square = v * v;
      term.product = h * gated;
    } else {
      const V of_v = V(0) - v * state.rstd * state.projection;
      const V of_gated = mode.gate_first ? math::fma(h, state.rstd, of_v) : h * state.rstd;
      out.grad_x = mode.gate_first ? of_gated * s : math::fma(of_gated, s, of_v);
      out.grad_gate = of_gated * in.x * math::fma(s, sigmoid.complement, sigmoid.value);
    }
  }
  BT_BETWEEN_PASSES {
    if (passes_done != 1) return;
    state.rstd = result.rstd = math::rsqrt(total.square / length + scalar.eps);
    state.projection = total.product * state.rstd / length * state.rstd;
  }
};
BT_REDUCTION(GatedRmsNormBackward)

// The weight's gradient. Here a slice is a column, so rstd varies along it.
struct GatedRmsNormSums {
  BT_INPUTS(x, gate, grad, rstd)
  BT_SUMS(product)
  BT_SUMS_PER_PASS(1)
  BT_RESULTS(grad_weight)
  BT_EACH_ELEMENT { term.product = in.x * math::silu(in.gate) * in.rstd * in.grad; }
  BT_BETWEEN_PASSES {
    if (passes_done == 1) result.grad_weight = total.product;
  }
};
BT_REDUCTION_BOTH_WAYS(GatedRmsNormSums)

}  // namespace bt
