// The norms of [N, C, ...] tensors, in either layout.
#include "host/layout.h"
#include "host/library.h"
#include "host/reduction.h"
#include "ops/norm/channel_norm_reduction.h"

namespace bt {
namespace {

// In place of a number of groups: a set is one channel of all the samples.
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
  Tensor mean, var, low = {};
};

// One checked call.
class Norm {
 public:
  Norm(const Check& check, const Tensor& x, i64 groups, const OptionalTensor& weight, const OptionalTensor& bias,
       double eps, std::string_view activation)
      : check(check),
        x(x),
        groups(groups),
        weight(weight),
        bias(bias),
        settings{{eps}, {check.activation("activation", activation)}} {
    check_channels(check, x, eps);
    if (groups != kBatch) {
      check.that(groups > 0 && holds((x.sym_size(1) % groups).sym_eq(0)), "num_groups", "must divide the ",
                 x.sym_size(1), " channels, got ", groups);
    }
    check.floating("weight", weight, {x.sym_size(1)});
    check.floating("bias", bias, {x.sym_size(1)});
    if (check.fake()) return;
    across = is_channels_last(x);
    // Where nothing lies between them, the samples of a batch norm are more positions.
    folded = groups == kBatch && (across || positions_of(x) == 1);
    lines = as_lines(x);
    chunk = chunk_length(check, across);
    members = groups == kBatch ? 1 : greater<i64>(x.size(1) / groups, 1);
  }

  Shape set_shape() const { return groups == kBatch ? Shape{x.sym_size(1)} : Shape{x.sym_size(0), groups}; }
  Tensor wide(c10::SymIntArrayRef shape) const { return allocate(x, shape, arithmetic_type(x)); }

  Statistics measure() const {
    const Statistics s = {wide(set_shape()), wide(set_shape()), wide(set_shape())};
    if (check.fake() || s.mean.numel() == 0) return s;
    // The channels of a group that lie in a row are one line. A set's chunks lie together.
    const Tensor runs =
        groups == kBatch || across ? lines : lines.reshape({x.size(0), groups, lines.size(1) / groups * lines.size(2)});
    const i64 samples = runs.size(0), channels = runs.size(1), chunks = chunk_count(runs.size(2), chunk);
    const Tensor parts = groups == kBatch ? wide({4, channels, samples, chunks}) : wide({4, samples, channels, chunks});
    const std::vector<Tensor> by_line = (groups == kBatch ? parts.transpose(1, 2) : parts).unbind();
    run_lines(
        check, lines_of<Moments>(), runs.sizes(),
        {.in = {runs}, .result = {by_line[0], by_line[1], by_line[2], by_line[3]}, .across = across, .chunk = chunk});
    const std::vector<Tensor> by_set = parts.view({4, s.mean.numel(), parts.numel() / 4 / s.mean.numel()}).unbind();
    run_lines(check, lines_of<MergeMoments>(), by_set[0].sizes(),
              {.in = {by_set[0], by_set[1], by_set[2], by_set[3]},
               .result = {s.mean.view(-1), s.var.view(-1), s.low.view(-1)}});
    return s;
  }

  Tensor apply(const Statistics& s) const {
    const Tensor y = allocate_following(x);
    if (check.fake()) return y;
    run_lines(check, lines_of<ChannelNorm>(), lines.sizes(),
              {{lines},
               {of_set(s.mean), of_set(s.var), of_set(s.low), {weight, 1}, {bias, 0}},
               {as_lines(y)},
               {},
               settings,
               across,
               chunk});
    return y;
  }

  // Statistics that have no `low` were given, and do not depend on x. The last two results are wide.
  std::tuple<Tensor, Tensor, Tensor> backward(const Tensor& grad, const Statistics& s, const OptionalTensor& grad_mean,
                                              const OptionalTensor& grad_var) const {
    const Tensor grad_x = allocate_following(x), grad_weight = wide({x.sym_size(1)}), grad_bias = wide({x.sym_size(1)});
    if (check.fake()) return {grad_x, grad_weight, grad_bias};
    if (x.numel() == 0) return {grad_x, grad_weight.zero_(), grad_bias.zero_()};

    const Tensor grads = as_lines(grad), weighted = wide(leading_shape(lines)), plain = allocate(weighted);
    const LineSlot mean = of_set(s.mean), var = of_set(s.var), low = of_set(s.low), gain = {weight, 1},
                   shift = {bias, 0};
    const bool measured = s.low.defined();
    sum_lines(check, measured ? lines_of<ChannelSums>() : lines_of<GivenNormBackward>(), lines.sizes(),
              {{lines, grads},
               {mean, var, low, gain, shift},
               {measured ? Tensor() : as_lines(grad_x)},
               {weighted, plain},
               settings,
               across});
    sum_chunks(check, weighted, grad_weight);
    sum_chunks(check, plain, grad_bias);
    if (!measured) return {grad_x, grad_weight, grad_bias};

    const Tensor slope = wide(set_shape()), level = wide(set_shape());
    const auto by_set = [&](const Tensor& t) {
      return groups == kBatch ? t.unsqueeze(1) : t.unflatten(-1, {groups, members});
    };
    const Tensor first = by_set(groups == kBatch ? grad_weight : weighted),
                 second = by_set(groups == kBatch ? grad_bias : plain);
    run_lines(check, lines_of<MergeSums>(), first.sizes(),
              {{first, second, {given(weight) ? by_set(*weight) : Tensor(), 1}},
               {s.var, {grad_mean, 0}, {grad_var, 0}},
               {},
               {slope, level},
               {{settings.scalar[0], double(slope.numel()) / double(x.numel())}}});
    run_lines(check, lines_of<ChannelNormBackward>(), lines.sizes(),
              {{lines, grads},
               {mean, var, low, gain, shift, of_set(slope), of_set(level)},
               {as_lines(grad_x)},
               {},
               settings,
               across,
               chunk});
    return {grad_x, grad_weight, grad_bias};
  }

 private:
  // As [samples, C, positions]. Of a result, it is a view.
  Tensor as_lines(const Tensor& t) const {
    return folded ? t.movedim(1, -1).reshape({1, t.size(0) * positions_of(t), t.size(1)}).mT()
                  : t.reshape({t.size(0), t.size(1), positions_of(t)});
  }
  LineSlot of_set(const Tensor& t) const { return LineSlot(t).shared_by(members); }

  const Check& check;
  const Tensor& x;
  const i64 groups;
  const OptionalTensor &weight, &bias;
  const Settings settings;
  Tensor lines;
  bool folded = false, across = false;
  i64 chunk = 0, members = 1;
};

using In = const Tensor&;
using Maybe = const OptionalTensor&;

// A number of groups that is None means a batch norm.
std::tuple<Tensor, Tensor, Tensor, Tensor> forward(In x, std::optional<i64> groups, Maybe weight, Maybe bias,
                                                   double eps, std::string_view activation) {
  const Check check(groups ? "group_norm" : "batch_norm", "x", x);
  check.that(groups != kBatch, "num_groups", "must be at least 1, got ", kBatch);
  const Norm norm(check, x, groups.value_or(kBatch), weight, bias, eps, activation);
  const Statistics s = norm.measure();
  return {norm.apply(s), s.mean, s.var, s.low};
}

Tensor group_norm(In x, i64 groups, Maybe weight, Maybe bias, double eps, std::string_view activation) {
  return std::get<0>(forward(x, groups, weight, bias, eps, activation));
}

std::tuple<Tensor, Tensor, Tensor> batch_norm(In x, Maybe weight, Maybe bias, double eps) {
  const auto [y, mean, var, low] = forward(x, std::nullopt, weight, bias, eps, "none");
  return {y, mean, var};
}

Tensor batch_norm_inference(In x, In mean, In var, Maybe weight, Maybe bias, double eps) {
  const Check check("batch_norm_inference", "x", x);
  const Norm norm(check, x, kBatch, weight, bias, eps, "none");
  for (const auto& [name, t] : {std::pair{"mean", &mean}, {"var", &var}}) {
    check.floating(name, *t);
    check.shape(name, *t, norm.set_shape());
  }
  return norm.apply({mean, var});
}

std::tuple<Tensor, Tensor, Tensor> backward(In grad, Maybe grad_mean, Maybe grad_var, In mean, In var, Maybe low, In x,
                                            std::optional<i64> groups, Maybe weight, Maybe bias, double eps,
                                            std::string_view activation) {
  const Check check("_channel_norm_backward", "x", x);
  const Norm norm(check, x, groups.value_or(kBatch), weight, bias, eps, activation);
  check.twin("grad", grad, x);
  check.device("mean", mean), check.device("var", var);
  for (const auto& [name, t] : {std::pair<const char*, OptionalTensor>{"mean", mean},
                                {"var", var},
                                {"low", low},
                                {"grad_mean", grad_mean},
                                {"grad_var", grad_var}}) {
    check.floating(name, t, norm.set_shape());
  }
  return norm.backward(grad, {mean, var, low.value_or(Tensor())}, grad_mean, grad_var);
}

// With a gradient, it is the backward.
Tensor unit_length(const Check& check, const Tensor& x, const OptionalTensor& grad, double eps) {
  check_channels(check, x, eps);
  if (grad) check.twin("grad", *grad, x);
  const Tensor y = allocate_following(x);
  if (check.fake()) return y;
  const auto as_lines = [](const Tensor& t) { return t.reshape({t.size(0), t.size(1), positions_of(t)}).mT(); };
  const Tensor lines = as_lines(x);
  run_lines(check, grad ? lines_of<UnitLengthBackward>() : lines_of<UnitLength>(), lines.sizes(),
            {.in = {lines, grad ? as_lines(*grad) : Tensor()},
             .out = {as_lines(y)},
             .settings = {{1 / eps}},
             .across = !is_channels_last(x)});
  return y;
}

Tensor l2_normalize_nchw(In x, double eps) { return unit_length({"l2_normalize_nchw", "x", x}, x, std::nullopt, eps); }
Tensor l2_normalize_backward(In grad, In x, double eps) {
  return unit_length({"_l2_normalize_backward", "x", x}, x, grad, eps);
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
