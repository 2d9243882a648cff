#include "host/gradient.h"

namespace bt {
namespace {

Tensors scale_backward(const Backward& call) {
  static const Op scale("scale");
  return {scale(call.grad(), call.options[0])};
}

Tensors cast_backward(const Backward& call) {
  static const Op cast("cast");
  return {cast(call.grad(), call.inputs[0].dtype)};
}

Tensors log_backward(const Backward& call) {
  static const Op div("div", "Tensor");
  return {div(call.grad(), call.saved[0])};
}

Tensors exp_backward(const Backward& call) {
  static const Op mul("mul", "Tensor");
  return {mul(call.grad(), call.saved[0])};
}

Formula slope_of(const char* function) {
  return [function](const Backward& call) -> Tensors {
    static const Op backward("_elementwise_backward");
    const auto bound = [&](size_t i) { return call.options.empty() ? c10::IValue() : call.options[i]; };
    return {backward(call.grad(), call.saved[0], function, 1, bound(0), bound(1))};
  };
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  define_gradient(m, "scale", save_nothing, scale_backward);
  define_gradient(m, "cast", save_nothing, cast_backward);
  define_gradient(m, "log", save_inputs, log_backward);
  define_gradient(m, "exp", save_results, exp_backward);
  define_gradient(m, "round", save_nothing, [](const Backward& call) { return call.grads; });
  for (const char* name : {"sin", "cos", "rsqrt", "clamp"}) define_gradient(m, name, save_inputs, slope_of(name));
}

}  // namespace bt
