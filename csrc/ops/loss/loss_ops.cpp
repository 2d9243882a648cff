#include "cpu/threads.h"
#include "host/layout.h"
#include "host/library.h"
#include "host/reduction.h"
#include "ops/loss/loss_pointwise.h"
#include "ops/loss/loss_reduction.h"
#include "ops/loss/softmax_reduction.h"

namespace bt {
namespace {

Tensor softmax(const Tensor& x, const OptionalTensor& mask) {
  const Check check("softmax", "x", x);
  check.has_last_dim("x", x);
  check.mask("mask", mask, x.sym_sizes());
  const Tensor y = allocate(x);
  if (check.fake()) return y;
  const cpu::FlushSubnormals flush;
  run_reduction(check, given(mask) ? reduction_kernels<Softmax<true>>() : reduction_kernels<Softmax<false>>(),
                x.sizes(), {.in = {x, {mask, 1}}, .out = {y}});
  return y;
}

Tensor softmax_backward(const Tensor& grad, const Tensor& y) {
  const Check check("_softmax_backward", "y", y);
  check.has_last_dim("y", y);
  check.same_dtype_and_shape("grad", grad, y);
  const Tensor grad_x = allocate(y);
  const cpu::FlushSubnormals flush;
  if (!check.fake())
    run_reduction(check, reduction_kernels<SoftmaxBackward>(), y.sizes(), {.in = {y, grad}, .out = {grad_x}});
  return grad_x;
}

void check_target(const Check& check, const Tensor& target, const Tensor& like) {
  check.floating("target", target);
  check.shape("target", target, like.sym_sizes());
}

// The shape of the loss.
Shape check_mse(const Check& check, const Tensor& prediction, const Tensor& target, std::string_view reduction) {
  check_target(check, target, prediction);
  if (reduction == "none") return Shape(prediction.sym_sizes().begin(), prediction.sym_sizes().end());
  if (reduction == "mean" || reduction == "sum") return {};
  check.that(reduction == "per_sample", "reduction", "must be mean, sum, none or per_sample, got '", reduction, "'");
  check.has_last_dim("prediction", prediction);
  return {prediction.sym_size(0)};
}

// How many elements go into each value of the loss, and what their sum is multiplied by.
std::pair<i64, double> count_and_factor(const Tensor& prediction, const Tensor& loss, std::string_view reduction) {
  const i64 count = c10::multiply_integers(prediction.sizes().slice(loss.dim()));
  return {count, reduction == "sum" ? 1 : 1 / double(count)};
}

Tensor mse(const Tensor& prediction, const Tensor& target, std::string_view reduction) {
  const Check check("mse", "prediction", prediction);
  const Tensor loss = allocate_following(prediction, check_mse(check, prediction, target, reduction),
                                         arithmetic_type(prediction), {&prediction});
  if (check.fake()) return loss;
  if (reduction == "none") {
    pointwise<Difference>(check, loss.sizes(), {loss}, {prediction, target, at::Scalar(0)}, {.mode = {true}});
    return loss;
  }
  // Channels-last images are summed in the order of memory, which saves a copy.
  const bool channels_last = wants_channels_last(prediction.dim(), {&prediction});
  const auto [count, factor] = count_and_factor(prediction, loss, reduction);
  const i64 shape[] = {loss.numel(), count};
  const auto as_slices = [&](const Tensor& t) { return (channels_last ? t.movedim(1, -1) : t).reshape(shape); };
  run_chunked_sum(
      check, reduction_kernels<SquaredDistance>(), shape,
      {.in = {as_slices(prediction), as_slices(target)}, .result = {loss.view(-1)}, .settings = {.scalar = {factor}}});
  return loss;
}

// The prediction's gradient. With the two exchanged, it is the target's.
Tensor mse_backward(const Tensor& grad, const Tensor& prediction, const Tensor& target, std::string_view reduction) {
  const Check check("_mse_backward", "prediction", prediction);
  check.floating("grad", grad);
  check.shape("grad", grad, check_mse(check, prediction, target, reduction));
  const Tensor out = allocate_following(prediction);
  if (check.fake()) return out;
  at::DimVector shape(grad.sizes());
  shape.resize(out.dim(), 1);
  pointwise<Difference>(check, out.sizes(), {out}, {prediction, target, grad.view(shape)},
                        {.scalar = {2 * count_and_factor(prediction, grad, reduction).second}});
  return out;
}

void check_bce(const Check& check, const Tensor& logits, const Tensor& target, const OptionalTensor& mask,
               double pos_weight) {
  check.has_last_dim("logits", logits);
  check_target(check, target, logits);
  check.mask("mask", mask, logits.sym_sizes());
  check.finite("pos_weight", pos_weight);
}

Tensor bce_with_logits(const Tensor& logits, const Tensor& target, const OptionalTensor& mask, double pos_weight) {
  const Check check("bce_with_logits", "logits", logits);
  check_bce(check, logits, target, mask, pos_weight);
  const Tensor loss = allocate(logits, leading_shape(logits), arithmetic_type(logits));
  if (check.fake()) return loss;
  run_chunked_sum(check, reduction_kernels<Bce>(), logits.sizes(),
                  {.in = {logits, target, {mask, 1}}, .result = {loss}, .settings = {.scalar = {pos_weight}}});
  return loss;
}

Tensor bce_backward(const Tensor& grad, const Tensor& logits, const Tensor& target, const OptionalTensor& mask,
                    double pos_weight, bool of_target) {
  const Check check("_bce_backward", "logits", logits);
  check_bce(check, logits, target, mask, pos_weight);
  check.floating("grad", grad);
  check.shape("grad", grad, leading_shape(logits));
  const Tensor out = allocate(of_target ? target : logits);
  if (check.fake()) return out;
  run_reduction(check, reduction_kernels<BceBackward>(), logits.sizes(),
                {.in = {logits, target, {mask, 1}},
                 .slice_in = {grad},
                 .out = {out},
                 .settings = {.scalar = {pos_weight}, .mode = {of_target}},
                 .chunk = chunk_length(check, false)});
  return out;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  define(m, "softmax(Tensor x, Tensor? mask=None) -> Tensor", softmax);
  define(m, "_softmax_backward(Tensor grad, Tensor y) -> Tensor", softmax_backward);
  define(m, "mse(Tensor prediction, Tensor target, str reduction=\"mean\") -> Tensor", mse);
  define(m, "_mse_backward(Tensor grad, Tensor prediction, Tensor target, str reduction) -> Tensor", mse_backward);
  define(m, "bce_with_logits(Tensor logits, Tensor target, Tensor? mask=None, float pos_weight=1.) -> Tensor",
         bce_with_logits);
  define(m,
         "_bce_backward(Tensor grad, Tensor logits, Tensor target, Tensor? mask, float pos_weight, bool of_target) -> "
         "Tensor",
         bce_backward);
}

}  // namespace bt
