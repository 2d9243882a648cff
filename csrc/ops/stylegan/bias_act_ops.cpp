#include <algorithm>
#include <numbers>

#include "host/images.h"
#include "host/library.h"
#include "host/reduction.h"
#include "ops/stylegan/bias_act_pointwise.h"
#include "ops/stylegan/bias_act_reduction.h"

namespace bt {
namespace {

using Option = std::optional<double>;

FunctorSettings parse_settings(const Check& check, std::string_view name, Option alpha, Option gain, Option clamp) {
  constexpr std::string_view kNames[] = {"linear", "relu", "lrelu",    "tanh", "sigmoid",
                                         "elu",    "selu", "softplus", "swish"};
  const int act = std::ranges::find(kNames, name) - kNames;
  check.that(act <= kActSwish, "act", "must be linear, relu, lrelu, tanh, sigmoid, elu, selu, softplus or swish, got '",
             name, "'");
  check.that(!alpha || act == kActLrelu, "alpha", "must be None with ", name, ", as only lrelu has one, got ",
             alpha.value_or(0));
  check.finite("alpha", alpha.value_or(0));
  check.finite("gain", gain.value_or(0));
  check.that(clamp.value_or(0) >= 0, "clamp", "must be at least 0, got ", clamp.value_or(0));
  const bool halves = act == kActRelu || act == kActLrelu || act == kActSwish;
  return {.scalar = {alpha.value_or(0.2), gain.value_or(halves ? std::numbers::sqrt2 : 1), clamp.value_or(INFINITY)},
          .mode = {act}};
}

void check_bias(const Check& check, const Tensor& x, const OptionalTensor& bias, i64 dim) {
  if (!given(bias)) return;
  check.that(dim >= -x.dim() && dim < x.dim(), "dim", "must be a dimension of x ", x.sym_sizes(), ", got ", dim);
  check.floating("bias", bias, {x.sym_size(dim)});
}

Tensor along(const Tensor& x, const Tensor& bias, i64 dim) {
  std::vector<int64_t> shape(dim < 0 ? -dim : x.dim() - dim, 1);
  shape[0] = bias.size(0);
  return bias.view(shape);
}

Tensor bias_act(const Tensor& x, const OptionalTensor& bias, i64 dim, std::string_view act, Option alpha, Option gain,
                Option clamp) {
  const Check check("bias_act", "x", x);
  check_bias(check, x, bias, dim);
  const FunctorSettings settings = parse_settings(check, act, alpha, gain, clamp);
  const Tensor y = allocate_following(x);
  if (!check.fake())
    pointwise<BiasAct>(check, y.sizes(), {y},
                       {x, given(bias) ? PointwiseArg(along(x, *bias, dim)) : PointwiseArg(-0.0)}, settings);
  return y;
}

// const Tensor& memory, dense tensors are [before, channels, after].
void backward_with_bias(const Check& check, const Tensor& grad, const Tensor& x, const Tensor& bias, i64 dim,
                        const FunctorSettings& settings, const Tensor& out, const Tensor& sums) {
  const i64 channels = bias.size(0), after = channels > 1 ? out.stride(dim) : out.numel(),
            before = out.numel() / (channels * after);
  const bool across = after == 1 && channels > 1;
  const auto slices = [&](const Tensor& t) {
    const Tensor dense = dense_images(check, t, has_channels_last(x));
    return across ? dense.as_strided({channels, before}, {1, channels})
                  : dense.as_strided({before, channels, after}, {channels * after, after, 1});
  };
  const Tensor to = slices(out), shares = across || before == 1 ? sums : allocate(sums, {before, channels});
  run_chunked_sum(check, reduction_kernels<BiasActSums>(), to.sizes(),
                  {.in = {slices(grad), slices(x)},
                   .slice_in = {bias},
                   .out = {to},
                   .result = {shares},
                   .settings = settings,
                   .across = across});
  if (!shares.is_same(sums)) sum_chunks(check, shares, sums);
}

// grad times a derivative, and if there is a bias its share of that, unrounded.
std::tuple<Tensor, Tensor> bias_act_backward(const Tensor& grad, const Tensor& x, const OptionalTensor& bias, i64 dim,
                                             std::string_view act, Option alpha, Option gain, Option clamp, i64 order) {
  const Check check("_bias_act_backward", "x", x);
  check.same_dtype_and_shape("grad", grad, x);
  check_bias(check, x, bias, dim);
  FunctorSettings settings = parse_settings(check, act, alpha, gain, clamp);
  check.that(order == 1 || order == 2, "order", "must be 1 or 2, got ", order);
  settings.mode[1] = clamp ? -order : order;
  const Tensor out = allocate_following(x), sums = allocate(x, {given(bias) ? x.sym_size(dim) : 0}, arithmetic_type(x));
  if (check.fake()) return {out, sums};
  if (out.numel() == 0) return {out, sums.zero_()};
  if (given(bias)) {
    backward_with_bias(check, grad, x, *bias, dim, settings, out, sums);
  } else {
    pointwise<BiasActBackward>(check, out.sizes(), {out}, {grad, x}, settings);
  }
  return {out, sums};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  define(m,
         "bias_act(Tensor x, Tensor? bias=None, int dim=1, str act=\"linear\", float? alpha=None, float? gain=None, "
         "float? clamp=None) -> Tensor",
         bias_act);
  define(m,
         "_bias_act_backward(Tensor grad, Tensor x, Tensor? bias, int dim, str act, float? alpha, float? gain, float? "
         "clamp, int order) -> (Tensor, Tensor)",
         bias_act_backward);
}

}  // namespace bt
