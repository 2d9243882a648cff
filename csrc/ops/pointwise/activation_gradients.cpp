#include "host/gradient.h"

namespace bt {
namespace {

Formula slope_of(const char* activation) {
  return [activation](const Backward& call) -> Tensors {
    static const Op backward("_activation_backward");
    const c10::IValue parameter = call.options.empty() ? c10::IValue(0.0) : call.options[0];
    return {backward(call.grad(), call.saved[0], activation, 1, parameter)};
  };
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  // These three save their result, which the next layer keeps anyway.
  for (const char* name : {"relu", "tanh", "sigmoid"}) define_gradient(m, name, save_results, slope_of(name));
  for (const char* name : {"silu", "gelu", "gelu_exact", "quick_gelu", "elu", "leaky_relu"})
    define_gradient(m, name, save_inputs, slope_of(name));
}

}  // namespace bt
