// The norms of [N, C, ...] tensors, in either layout.
#include "host/layout.h"
#include "host/library.h"
#include "host/reduction.h"
#include "ops/norm/channel_norm_reduction.h"
#include "ops/norm/l2_normalize_reduction.h"

namespace bt {
namespace {

// As a number of groups, this means a batch norm.
constexpr i64 kBatch = 0;

void check_channels(const Check& check, const Tensor& x, double eps) {
  check.that(x.dim() >= 2, "x", "must be [N, C, ...], got shape ", x.sym_sizes());
  check.at_least("eps", eps, 0);
}

i64 positions_of(const Tensor& x) { return c10::multiply_integers(x.sizes().slice(2)); }

bool is_channels_last(const Tensor& x) {
  return x.size(1) > 1 && (positions_of(x) == 1 || wants_channels_last(x.dim(), {&x}));
}

struct Statistics {
  Tensor mean, var, residual = {};
};

// The results of Moments.
struct ChunkMoments {
  Tensor centre, sum_of_distances, sum_of_squares, count;
};

ChunkMoments unpack(const Tensor& moments) {
  const std::vector<Tensor> rows = moments.unbind();
  return {rows[0], rows[1], rows[2], rows[3]};
}

// One checked call of a group norm or a batch norm.
class Norm {
 public:
  Norm(const Check& check, const Tensor& x, i64 groups, const OptionalTensor& weight, const OptionalTensor& bias,
       double eps, std::string_view activation)
      : check(check),
        x(x),
        groups(groups),
        weight(weight),
        bias(bias),
        eps(eps),
        settings{.scalar = {eps}, .mode = {check.activation("activation", activation)}} {
    check_channels(check, x, eps);
    if (groups != kBatch) {
      check.that(groups > 0 && holds((x.sym_size(1) % groups).sym_eq(0)), "num_groups", "must divide the ",
                 x.sym_size(1), " channels, got ", groups);
    }
    check.floating("weight", weight, {x.sym_size(1)});
    check.floating("bias", bias, {x.sym_size(1)});
    if (check.fake()) return;
    across = is_channels_last(x);
    // In a channels-last batch norm, a channel's positions in all the samples are evenly spaced, and make one slice.
    batch_is_one_slice = groups == kBatch && (across || positions_of(x) == 1);
    slices = as_slices(x);
    chunk = chunk_length(check, across);
    channels_per_set = groups == kBatch ? 1 : max<i64>(x.size(1) / groups, 1);
  }

  Shape set_shape() const { return groups == kBatch ? Shape{x.sym_size(1)} : Shape{x.sym_size(0), groups}; }
  Tensor allocate_unrounded(c10::SymIntArrayRef shape) const { return allocate(x, shape, arithmetic_type(x)); }

  Statistics compute_statistics() const {
    const Statistics s = {allocate_unrounded(set_shape()), allocate_unrounded(set_shape()),
                          allocate_unrounded(set_shape())};
    if (check.fake() || s.mean.numel() == 0) return s;
    // A contiguous group's channels make one slice. The moments of a set's chunks are stored next to each other.
    const Tensor runs = groups == kBatch || across
                            ? slices
                            : slices.reshape({x.size(0), groups, slices.size(1) / groups * slices.size(2)});
    const i64 samples = runs.size(0), channels = runs.size(1), chunks = chunk_count(runs.size(2), chunk);
    const Tensor moments = groups == kBatch ? allocate_unrounded({4, channels, samples, chunks})
                                            : allocate_unrounded({4, samples, channels, chunks});
    const ChunkMoments by_slice = unpack(groups == kBatch ? moments.transpose(1, 2) : moments);
    run_reduction(check, reduction_kernels<Moments>(), runs.sizes(),
                  {.in = {runs},
                   .result = {by_slice.centre, by_slice.sum_of_distances, by_slice.sum_of_squares, by_slice.count},
                   .across = across,
                   .chunk = chunk});
    const ChunkMoments by_set = unpack(moments.view({4, s.mean.numel(), moments.numel() / 4 / s.mean.numel()}));
    run_reduction(check, reduction_kernels<MergeMoments>(), by_set.centre.sizes(),
                  {.in = {by_set.centre, by_set.sum_of_distances, by_set.sum_of_squares, by_set.count},
                   .result = {s.mean.view(-1), s.var.view(-1), s.residual.view(-1)}});
    return s;
  }

  Tensor apply(const Statistics& s) const {
    const Tensor y = allocate_following(x);
    if (check.fake()) return y;
    run_reduction(check, reduction_kernels<ChannelNorm>(), slices.sizes(),
                  {.in = {slices},
                   .slice_in = {per_set(s.mean), per_set(s.var), per_set(s.residual), {weight, 1}, {bias, 0}},
                   .out = {as_slices(y)},
                   .settings = settings,
                   .across = across,
                   .chunk = chunk});
    return y;
  }

  // Statistics with no residual were passed in, as at inference, and do not depend on x. The gradients of the weight
  // and the bias are in the arithmetic type.
  std::tuple<Tensor, Tensor, Tensor> backward(const Tensor& grad, const Statistics& s, const OptionalTensor& grad_mean,
                                              const OptionalTensor& grad_var) const {
    const Tensor grad_x = allocate_following(x), grad_weight = allocate_unrounded({x.sym_size(1)}),
                 grad_bias = allocate_unrounded({x.sym_size(1)});
    if (check.fake()) return {grad_x, grad_weight, grad_bias};
    if (x.numel() == 0) return {grad_x, grad_weight.zero_(), grad_bias.zero_()};

    const Tensor grads = as_slices(grad), slice_grad_weight = allocate_unrounded(leading_shape(slices)),
                 slice_grad_bias = allocate(slice_grad_weight);
    const ReductionArg mean = per_set(s.mean), var = per_set(s.var), residual = per_set(s.residual), gain = {weight, 1},
                       shift = {bias, 0};
    const bool depend_on_x = s.residual.defined();
    run_chunked_sum(
        check, depend_on_x ? reduction_kernels<ChannelNormSums<false>>() : reduction_kernels<ChannelNormSums<true>>(),
        slices.sizes(),
        {.in = {slices, grads},
         .slice_in = {mean, var, residual, gain, shift},
         .out = {depend_on_x ? Tensor() : as_slices(grad_x)},
         .result = {slice_grad_weight, slice_grad_bias},
         .settings = settings,
         .across = across});
    sum_chunks(check, slice_grad_weight, grad_weight);
    sum_chunks(check, slice_grad_bias, grad_bias);
    if (!depend_on_x) return {grad_x, grad_weight, grad_bias};

    const Tensor slope = allocate_unrounded(set_shape()), intercept = allocate_unrounded(set_shape());
    const auto by_set = [&](const Tensor& t) {
      return groups == kBatch ? t.unsqueeze(1) : t.unflatten(-1, {groups, channels_per_set});
    };
    const Tensor sums_of_g_times_n = by_set(groups == kBatch ? grad_weight : slice_grad_weight),
                 sums_of_g = by_set(groups == kBatch ? grad_bias : slice_grad_bias);
    run_reduction(check, reduction_kernels<StatisticsBackward>(), sums_of_g_times_n.sizes(),
                  {.in = {sums_of_g_times_n, sums_of_g, {given(weight) ? by_set(*weight) : Tensor(), 1}},
                   .slice_in = {s.var, {grad_mean, 0}, {grad_var, 0}},
                   .result = {slope, intercept},
                   .settings = {.scalar = {eps, double(slope.numel()) / double(x.numel())}}});
    run_reduction(check, reduction_kernels<ChannelNormBackward>(), slices.sizes(),
                  {.in = {slices, grads},
                   .slice_in = {mean, var, residual, gain, shift, per_set(slope), per_set(intercept)},
                   .out = {as_slices(grad_x)},
                   .settings = settings,
                   .across = across,
                   .chunk = chunk});
    return {grad_x, grad_weight, grad_bias};
  }

 private:
  // As [samples, C, positions]. Of a result, it is a view.
  Tensor as_slices(const Tensor& t) const {
    return batch_is_one_slice ? t.movedim(1, -1).reshape({1, t.size(0) * positions_of(t), t.size(1)}).mT()
                              : t.reshape({t.size(0), t.size(1), positions_of(t)});
  }
  ReductionArg per_set(const Tensor& t) const { return ReductionArg(t).shared_by(channels_per_set); }

  const Check& check;
  const Tensor& x;
  const i64 groups;
  const OptionalTensor &weight, &bias;
  const double eps;
  const FunctorSettings settings;
  Tensor slices;
  bool batch_is_one_slice = false, across = false;
  i64 chunk = 0, channels_per_set = 1;
};

// A number of groups that is None means a batch norm.
std::tuple<Tensor, Tensor, Tensor, Tensor> forward(const Tensor& x, std::optional<i64> groups,
                                                   const OptionalTensor& weight, const OptionalTensor& bias, double eps,
                                                   std::string_view activation) {
  const Check check(groups ? "group_norm" : "batch_norm", "x", x);
  check.that(groups != kBatch, "num_groups", "must be at least 1, got ", kBatch);
  const Norm norm(check, x, groups.value_or(kBatch), weight, bias, eps, activation);
  const Statistics s = norm.compute_statistics();
  return {norm.apply(s), s.mean, s.var, s.residual};
}

Tensor group_norm(const Tensor& x, i64 groups, const OptionalTensor& weight, const OptionalTensor& bias, double eps,
                  std::string_view activation) {
  return std::get<0>(forward(x, groups, weight, bias, eps, activation));
}

std::tuple<Tensor, Tensor, Tensor> batch_norm(const Tensor& x, const OptionalTensor& weight, const OptionalTensor& bias,
                                              double eps) {
  const auto [y, mean, var, residual] = forward(x, std::nullopt, weight, bias, eps, "none");
  return {y, mean, var};
}

Tensor batch_norm_inference(const Tensor& x, const Tensor& mean, const Tensor& var, const OptionalTensor& weight,
                            const OptionalTensor& bias, double eps) {
  const Check check("batch_norm_inference", "x", x);
  const Norm norm(check, x, kBatch, weight, bias, eps, "none");
  for (const auto& [name, t] : {std::pair{"mean", &mean}, {"var", &var}}) {
    check.floating(name, *t);
    check.shape(name, *t, norm.set_shape());
  }
  return norm.apply({mean, var});
}

std::tuple<Tensor, Tensor, Tensor> backward(const Tensor& grad, const OptionalTensor& grad_mean,
                                            const OptionalTensor& grad_var, const Tensor& mean, const Tensor& var,
                                            const OptionalTensor& residual, const Tensor& x, std::optional<i64> groups,
                                            const OptionalTensor& weight, const OptionalTensor& bias, double eps,
                                            std::string_view activation) {
  const Check check("_channel_norm_backward", "x", x);
  const Norm norm(check, x, groups.value_or(kBatch), weight, bias, eps, activation);
  check.same_dtype_and_shape("grad", grad, x);
  check.device("mean", mean);
  check.device("var", var);
  for (const auto& [name, t] : {std::pair<const char*, OptionalTensor>{"mean", mean},
                                {"var", var},
                                {"low", residual},
                                {"grad_mean", grad_mean},
                                {"grad_var", grad_var}}) {
    check.floating(name, t, norm.set_shape());
  }
  return norm.backward(grad, {mean, var, residual.value_or(Tensor())}, grad_mean, grad_var);
}

// With a gradient, it is the backward.
Tensor l2_normalize(const Check& check, const Tensor& x, const OptionalTensor& grad, double eps) {
  check_channels(check, x, eps);
  if (grad) check.same_dtype_and_shape("grad", *grad, x);
  const Tensor y = allocate_following(x);
  if (check.fake()) return y;
  const auto as_slices = [](const Tensor& t) { return t.reshape({t.size(0), t.size(1), positions_of(t)}).mT(); };
  const Tensor slices = as_slices(x);
  run_reduction(check, grad ? reduction_kernels<L2NormalizeBackward>() : reduction_kernels<L2Normalize>(),
                slices.sizes(),
                {.in = {slices, grad ? as_slices(*grad) : Tensor()},
                 .out = {as_slices(y)},
                 .settings = {.scalar = {1 / eps}},
                 .across = !is_channels_last(x)});
  return y;
}

Tensor l2_normalize_nchw(const Tensor& x, double eps) {
  return l2_normalize({"l2_normalize_nchw", "x", x}, x, std::nullopt, eps);
}
Tensor l2_normalize_backward(const Tensor& grad, const Tensor& x, double eps) {
  return l2_normalize({"_l2_normalize_backward", "x", x}, x, grad, eps);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  const std::string affine = "Tensor? weight=None, Tensor? bias=None, float eps=1e-05";
  const std::string all = "Tensor x, int? num_groups, Tensor? weight, Tensor? bias, float eps, str activation";
  const auto one = [&](const std::string& schema, auto* host) { define(m, schema.c_str(), host); };
  one("group_norm(Tensor x, int num_groups, " + affine + ", str activation=\"none\") -> Tensor", group_norm);
  one("batch_norm(Tensor x, " + affine + ") -> (Tensor, Tensor, Tensor)", batch_norm);
  one("batch_norm_inference(Tensor x, Tensor mean, Tensor var, " + affine + ") -> Tensor", batch_norm_inference);
  one("_channel_norm_forward(" + all + ") -> (Tensor, Tensor, Tensor, Tensor)", forward);
  one("_channel_norm_backward(Tensor grad, Tensor? grad_mean, Tensor? grad_var, Tensor mean, Tensor var, Tensor? "
      "low, " +
          all + ") -> (Tensor, Tensor, Tensor)",
      backward);
  one("l2_normalize_nchw(Tensor x, float eps=1e-12) -> Tensor", l2_normalize_nchw);
  one("_l2_normalize_backward(Tensor grad, Tensor x, float eps) -> Tensor", l2_normalize_backward);
}

}  // namespace bt
