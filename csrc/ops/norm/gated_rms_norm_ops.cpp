#include "host/library.h"
#include "host/reduction.h"
#include "ops/norm/gated_rms_norm_reduction.h"

namespace bt {
namespace {

void check_gated_norm(const Check& check, const Tensor& x, const Tensor& gate, const OptionalTensor& weight, double eps,
                      i64 groups) {
  check.has_last_dim("x", x);
  check.floating("gate", gate, x.sym_sizes());
  check.floating("weight", weight, {x.sym_size(-1)});
  check.at_least("eps", eps, 0);
  check.that(groups > 0 && holds((x.sym_size(-1) % groups).sym_eq(0)), "groups", "must divide x's ", x.sym_size(-1),
             " features, got ", groups);
}

// As [rows, groups, features of a group].
Tensor in_groups(const Tensor& t, i64 groups) { return t.reshape({row_count(t), groups, t.size(-1) / groups}); }

Tensor gated_rms_norm(const Tensor& x, const Tensor& gate, const OptionalTensor& weight, double eps, int64_t groups,
                      bool gate_first) {
  const Check check("gated_rms_norm", "x", x);
  check_gated_norm(check, x, gate, weight, eps, groups);
  const Tensor y = allocate(x);
  if (check.fake() || y.numel() == 0) return y;
  const Tensor rows = in_groups(x, groups);
  const OptionalTensor gains = given(weight) ? in_groups(*weight, groups) : Tensor();
  run_reduction(check, reduction_kernels<GatedRmsNorm>(), rows.sizes(),
                {.in = {rows, in_groups(gate, groups), {gains, 1}},
                 .out = {in_groups(y, groups)},
                 .settings = {.scalar = {eps}, .mode = {gate_first}}});
  return y;
}

// The weight's gradient is in the arithmetic type.
std::tuple<Tensor, Tensor, Tensor> gated_rms_norm_backward(const Tensor& grad, const Tensor& x, const Tensor& gate,
                                                           const OptionalTensor& weight, double eps, int64_t groups,
                                                           bool gate_first, bool weight_grad) {
  const Check check("_gated_rms_norm_backward", "x", x);
  check_gated_norm(check, x, gate, weight, eps, groups);
  check.same_dtype_and_shape("grad", grad, x);
  const Tensor grad_x = allocate(x), grad_gate = allocate(gate);
  const Tensor grad_weight = allocate(x, {weight_grad ? x.sym_size(-1) : 0}, arithmetic_type(x));
  if (check.fake()) return {grad_x, grad_gate, grad_weight};
  if (x.numel() == 0) return {grad_x, grad_gate, grad_weight.zero_()};

  const Tensor rows = in_groups(x, groups), gates = in_groups(gate, groups), grads = in_groups(grad, groups);
  const OptionalTensor gains = given(weight) ? in_groups(*weight, groups) : Tensor();
  const Tensor rstd = allocate(x, leading_shape(rows), arithmetic_type(x));
  run_reduction(check, reduction_kernels<GatedRmsNormBackward>(), rows.sizes(),
                {.in = {rows, gates, {gains, 1}, grads},
                 .out = {in_groups(grad_x, groups), in_groups(grad_gate, groups)},
                 .result = {rstd},
                 .settings = {.scalar = {eps}, .mode = {gate_first}}});
  if (weight_grad) {
    const Tensor columns = rows.movedim(0, 2);
    run_chunked_sum(check, reduction_kernels<GatedRmsNormSums>(), columns.sizes(),
                    {.in = {columns, gates.movedim(0, 2), grads.movedim(0, 2), rstd.t().unsqueeze(1)},
                     .result = {grad_weight.view({groups, -1})},
                     .across = rows.size(2) > 1});
  }
  return {grad_x, grad_gate, grad_weight};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  define(m,
         "gated_rms_norm(Tensor x, Tensor gate, Tensor? weight=None, float eps=1e-06, int groups=1, bool "
         "gate_first=True) -> Tensor",
         gated_rms_norm);
  define(m,
         "_gated_rms_norm_backward(Tensor grad, Tensor x, Tensor gate, Tensor? weight, float eps, int groups, bool "
         "gate_first, "
         "bool weight_grad) -> (Tensor, Tensor, Tensor)",
         gated_rms_norm_backward);
}

}  // namespace bt
