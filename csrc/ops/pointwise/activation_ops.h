// For ops of other families that end with an activation.
#pragma once
#include "common/activation.h"
#include "host/check.h"

namespace bt {

// y = activation(x), where y has x's shape and may be x. The identity writes nothing.
void activate_into(const Check& check, Activation activation, const Tensor& x, const Tensor& y);

// y = activation(the first half of x's rows) times their second half. It may overwrite x.
void gate_halves_into(const Check& check, Activation activation, const Tensor& x, const Tensor& y);

// y = silu(gate) y.
void gate_by_silu(const Check& check, const Tensor& gate, const Tensor& y);

}  // namespace bt
