#include <limits>

#include "host/library.h"
#include "host/reduction.h"
#include "ops/linear/experts_launch.h"
#include "ops/linear/experts_pointwise.h"
#include "ops/linear/experts_reduction.h"
#include "ops/pointwise/activation_ops.h"

namespace bt {
namespace {

void check_choices(const Check& check, const Tensor& experts, const SymInt& tokens) {
  check.indices("experts", experts);
  check.rank("experts", experts, 2, "[T, K]");
  check.shape("experts", experts, {tokens, experts.sym_size(1)});
}

// What lies between an expert's two products.
struct ExpertActivation {
  ExpertActivation(const Check& check, std::string_view name, std::string_view gating, std::optional<double> limit,
                   double up_offset)
      : squares(name == "relu2"),
        gated(gating != "none"),
        interleaved(gating == "interleaved"),
        activation(squares ? kRelu : check.activation("activation", name)),
        limit(limit.value_or(std::numeric_limits<double>::infinity())),
        up_offset(up_offset) {
    check.that(!gated || interleaved || gating == "halves", "gating", "must be halves, interleaved or none, got '",
               gating, "'");
    check.that(!squares || !gated, "activation", "can be relu2 only with gating 'none', got '", gating, "'");
    if (limit) check.at_least("limit", *limit, 0);
    check.finite("up_offset", up_offset);
    check.that(gated || !limit, "limit", "needs a gate, got ", this->limit, " with gating 'none'");
    check.that(gated || up_offset == 0, "up_offset", "needs a gate, got ", up_offset, " with gating 'none'");
  }

  // It may overwrite `products`.
  Tensor apply(const Check& check, const Tensor& products) const {
    const FunctorSettings settings = {.scalar = {limit, up_offset}, .mode = {activation}};
    if (!gated) {
      if (squares)
        pointwise<ExpertGate>(check, products.sizes(), {products}, {products, products}, settings);  // relu(x) x
      if (!squares) activate_into(check, activation, products, products);
      return products;
    }
    const i64 width = products.size(2) / 2;
    const Tensor y = allocate(products, with_last(products, width));
    if (interleaved) {
      pointwise<ExpertGate>(check, y.sizes(), {y},
                            {products.slice(2, 0, 2 * width, 2), products.slice(2, 1, 2 * width, 2)}, settings);
    } else {
      pointwise<ExpertGate>(check, y.sizes(), {y}, {products, {products, width}}, settings);
    }
    return y;
  }

  bool squares, gated, interleaved;
  Activation activation;
  double limit, up_offset;
};

Tensor moe_experts(const Tensor& x, const Tensor& experts, const Tensor& routing, const Tensor& up, const Tensor& down,
                   const OptionalTensor& up_bias, const OptionalTensor& down_bias, std::string_view activation,
                   std::string_view gating, std::optional<double> limit, double up_offset, std::string_view up_qtype,
                   std::string_view down_qtype, const OptionalTensor& up_scales, const OptionalTensor& down_scales,
                   bool int8_activations) {
  const Check check("moe_experts", "x", x);
  check.float32_or_half("x", x.scalar_type());
  check.rank("x", x, 2, "[T, in]");
  check_choices(check, experts, x.sym_size(0));
  check.floating("routing", routing, experts.sym_sizes());
  const ExpertActivation between(check, activation, gating, limit, up_offset);
  AnyWeight first(check, {"up", "up_qtype", "up_scales", "up_bias"}, up, up_qtype, up_scales, up_bias, true);
  first.check_in_features(check, x.sym_size(1));
  check.that(!between.gated || holds((first.out_features() % 2).sym_eq(0)), "up",
             "must have an even number of rows to be gated, got shape ", up.sym_sizes());
  AnyWeight second(check, {"down", "down_qtype", "down_scales", "down_bias"}, down, down_qtype, down_scales, down_bias,
                   true);
  second.check_in_features(check, between.gated ? first.out_features() / 2 : first.out_features());
  check.that(down.sym_size(0).sym_eq(up.sym_size(0)), "down", "must have up's ", up.sym_size(0), " experts, got shape ",
             down.sym_sizes());
  check.that(!int8_activations || first.is_packed() || second.is_packed(), "int8_activations",
             "needs a packed weight, got only float ones");
  const Tensor y = allocate(x, with_last(x, second.out_features()));
  if (check.fake()) return y;

  const i64 tokens = x.size(0), choices = experts.size(1);
  const auto multiply = [&](const Tensor& rows, AnyWeight& weight) {
    const Tensor products = allocate(x, {tokens, choices, weight.out_features()});
    grouped_linear_into(check, rows, experts, weight, false, int8_activations, products);
    return products;
  };
  const Tensor inner = between.apply(check, multiply(x.unsqueeze(1).expand({-1, choices, -1}), first));
  run_reduction(
      check, reduction_kernels<WeightedSum>(), {tokens, y.size(1), choices},
      {.in = {multiply(inner, second).transpose(1, 2), routing.unsqueeze(1)}, .result = {y}, .across = y.size(1) > 1});
  return y;
}

Tensor grouped_linear(const Tensor& x, const Tensor& experts, const Tensor& weight, std::string_view qtype,
                      const OptionalTensor& scales, const OptionalTensor& bias, bool transposed) {
  const Check check("_grouped_linear", "x", x);
  check.float32_or_half("x", x.scalar_type());
  check.rank("x", x, 3, "[T, K, in]");
  check.indices("experts", experts);
  check.shape("experts", experts, leading_shape(x));
  AnyWeight stack(check, {"weight", "qtype", "scales", "bias"}, weight, qtype, scales, bias, true);
  check.that(!transposed || (stack.is_packed() && !given(bias)), "transposed",
             "needs a packed weight and no bias, got ", qtype);
  check.shape("x", x, with_last(x, transposed ? stack.out_features() : stack.in_features()));
  const Tensor y = allocate(x, with_last(x, transposed ? stack.in_features() : stack.out_features()));
  if (!check.fake()) grouped_linear_into(check, x, experts, stack, transposed, false, y);
  return y;
}

Tensor grouped_outer(const Tensor& a, const Tensor& b, const Tensor& experts, SymInt count, bool unrounded) {
  const Check check("_grouped_outer", "a", a);
  check.float32_or_half("a", a.scalar_type());
  check.rank("a", a, 3, "[T, K, rows]");
  check.rank("b", b, 3, "[T, K, columns]");
  check.floating("b", b, with_last(a, b.sym_size(2)));
  check.indices("experts", experts);
  check.shape("experts", experts, leading_shape(a));
  check.that(count.sym_ge(0), "count", "must not be negative, got ", count);
  const Tensor y = allocate(a, {count, a.sym_size(2), b.sym_size(2)}, unrounded ? at::kFloat : a.scalar_type());
  if (!check.fake()) grouped_outer_into(check, a, b, experts, y);
  return y;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  define(
      m,
      "moe_experts(Tensor x, Tensor experts, Tensor routing, Tensor up, Tensor down, Tensor? up_bias=None, "
      "Tensor? down_bias=None, str activation=\"silu\", str gating=\"halves\", float? limit=None, float up_offset=0., "
      "str up_qtype=\"float\", str down_qtype=\"float\", Tensor? up_scales=None, Tensor? down_scales=None, "
      "bool int8_activations=False) -> Tensor",
      moe_experts);
  define(m,
         "_grouped_linear(Tensor x, Tensor experts, Tensor weight, str qtype=\"float\", Tensor? scales=None, "
         "Tensor? bias=None, bool transposed=False) -> Tensor",
         grouped_linear);
  define(m, "_grouped_outer(Tensor a, Tensor b, Tensor experts, SymInt count, bool unrounded) -> Tensor",
         grouped_outer);
}

}  // namespace bt
