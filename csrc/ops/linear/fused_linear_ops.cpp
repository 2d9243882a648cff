#include "ops/linear/fused_linear.h"

#include "host/basic_pointwise.h"
#include "host/library.h"
#include "host/pointwise.h"
#include "ops/linear/any_weight.h"
#include "ops/norm/rms_norm_ops.h"
#include "ops/pointwise/activation_ops.h"

namespace bt {
namespace {

// Past this many rows the products take far longer than the launches and the passes between them.
constexpr i64 kMaxFusedRows = 24;

struct FusedCall {
  const Check& check;
  const Tensor& x;
  c10::SmallVector<AnyWeight, 3> weights;
  const OptionalTensor &norm_weight, &residual;
  double eps, weight_offset;
  Activation activation;
  bool gated, int8_activations;
};

void run_in_one_kernel(FusedCall& c, const Tensor& y) {
  c10::SmallVector<WeightView, 3> views;
  for (AnyWeight& weight : c.weights) views.push_back(weight.view(c.check));
  const TensorOperand x = as_rows(c.x, /*any_step=*/true), residual = as_rows(c.residual);
  const FusedLinearParams p = {.rows = row_count(c.x),
                               .depth = c.x.size(-1),
                               .outputs = y.size(-1),
                               .weights = views.data(),
                               .x = x.operand,
                               .norm_weight = describe(c.norm_weight),
                               .residual = residual.operand,
                               .y = as_rows(y).operand,
                               .eps = real(c.eps),
                               .weight_offset = real(c.weight_offset),
                               .activation = c.activation,
                               .gated = c.gated,
                               .int8_activations = c.int8_activations};
  cpu::launch(cpu::fused_linear, p, x, c.norm_weight, residual, y);
}

void run_in_stages(const FusedCall& c, const Tensor& y) {
  const Tensor normed = given(c.norm_weight) ? rms_norm(c.x, c.norm_weight, c.eps, c.weight_offset) : c.x;
  const Tensor products = c.gated ? allocate(y, with_last(y, 2 * y.size(-1))) : y;
  i64 column = 0;
  for (const AnyWeight& weight : c.weights) {
    const i64 count = weight.out_features().expect_int();
    weight.multiply(c.check, normed, c.int8_activations, products.narrow(-1, column, count));
    column += count;
  }
  if (c.gated) {
    gate_halves_into(c.check, c.activation, products, y);
  } else {
    activate_into(c.check, c.activation, y, y);
  }
  if (given(c.residual)) pointwise<Add>(c.check, y.sizes(), {y}, {y, *c.residual}, {.scalar = {1.0}});
}

Tensor fused_linear(const Tensor& x, at::TensorList weights, std::string_view qtypes,
                    const c10::List<OptionalTensor>& scales, const c10::List<OptionalTensor>& biases,
                    const OptionalTensor& norm_weight, double eps, double weight_offset, std::string_view activation,
                    bool gated, const OptionalTensor& residual, bool int8_activations) {
  const Check check("fused_linear", "x", x);
  check.float32_or_half("x", x.scalar_type());
  check.has_last_dim("x", x);
  const size_t count = weights.size();
  check.that(count > 0, "weights", "must hold a tensor, got none");
  const auto check_count = [&](const char* name, size_t found) {
    check.that(found == count, name, "must have an entry for each of the ", count, " weights, got ", found);
  };
  check_count("qtypes", std::ranges::count(qtypes, ' ') + 1);
  check_count("scales", scales.size());
  check_count("biases", biases.size());

  FusedCall call = {check,
                    x,
                    {},
                    norm_weight,
                    residual,
                    eps,
                    weight_offset,
                    check.activation("activation", activation),
                    gated,
                    int8_activations};
  SymInt columns = 0;
  for (size_t i = 0; i < count; ++i) {
    const std::string_view qtype = qtypes.substr(0, qtypes.find(' '));
    qtypes.remove_prefix(min(qtype.size() + 1, qtypes.size()));
    call.weights.emplace_back(check, AnyWeight::Names{"weights", "qtypes", "scales", "biases"}, weights[i], qtype,
                              scales.get(i), biases.get(i));
    call.weights.back().check_in_features(check, x.sym_size(-1));
    columns += call.weights.back().out_features();
  }
  check.that(!gated || holds((columns % 2).sym_eq(0)), "weights",
             "must have an even number of rows in all to be gated, got ", columns);
  check.that(!int8_activations || std::ranges::any_of(call.weights, &AnyWeight::is_packed), "int8_activations",
             "needs a packed weight, got only float ones");
  check.floating("norm_weight", norm_weight, {x.sym_size(-1)});
  check.at_least("eps", eps, 0);
  check.finite("weight_offset", weight_offset);
  check.that(given(norm_weight) || weight_offset == 0, "weight_offset", "needs a norm_weight to be added to, got ",
             weight_offset);
  const Shape shape = with_last(x, gated ? columns / 2 : columns);
  check.floating("residual", residual, shape);
  const Tensor y = allocate(x, shape);
  if (check.fake() || y.numel() == 0) return y;

  if (check.on_cpu() && row_count(x) <= kMaxFusedRows) {
    run_in_one_kernel(call, y);
  } else {
    run_in_stages(call, y);
  }
  return y;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  define(
      m,
      "fused_linear(Tensor x, Tensor[] weights, str qtypes, Tensor?[] scales, Tensor?[] biases, "
      "Tensor? norm_weight=None, float eps=1e-06, float weight_offset=0., str activation=\"none\", bool gated=False, "
      "Tensor? residual=None, bool int8_activations=False) -> Tensor",
      fused_linear);
}

}  // namespace bt
