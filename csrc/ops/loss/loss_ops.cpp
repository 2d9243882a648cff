#include "cpu/threads.h"
#include "host/layout.h"
#include "host/library.h"
#include "host/reduction.h"
#include "ops/loss/loss_pointwise.h"
#include "ops/loss/loss_reduction.h"

namespace bt {
namespace {

Tensor softmax(const Tensor& x, const OptionalTensor& mask) {
  const Check check("softmax", "x", x);
  check.has_rows("x", x);
  check.mask("mask", mask, x.sym_sizes());
  const Tensor y = allocate(x);
  if (check.fake()) return y;
  const cpu::FlushSubnormals flush;
  run_lines(check, given(mask) ? lines_of<Softmax<true>>() : lines_of<Softmax<false>>(), x.sizes(),
            {.in = {x, {mask, 1}}, .out = {y}});
  return y;
}

Tensor softmax_backward(const Tensor& grad, const Tensor& y) {
  const Check check("_softmax_backward", "y", y);
  check.has_rows("y", y);
  check.twin("grad", grad, y);
  const Tensor grad_x = allocate(y);
  const cpu::FlushSubnormals flush;
  if (!check.fake()) run_lines(check, lines_of<SoftmaxBackward>(), y.sizes(), {.in = {y, grad}, .out = {grad_x}});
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
  check.has_rows("prediction", prediction);
  return {prediction.sym_size(0)};
}

// How many elements go into each value of the loss, and what their sum is multiplied by.
std::pair<i64, double> pooling(const Tensor& prediction, const Tensor& loss, std::string_view reduction) {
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
  // Two channels-last images are summed as they lie.
  const bool turned = wants_channels_last(prediction.dim(), {&prediction});
  const auto [count, factor] = pooling(prediction, loss, reduction);
  const i64 shape[] = {loss.numel(), count};
  const auto as_lines = [&](const Tensor& t) { return (turned ? t.movedim(1, -1) : t).reshape(shape); };
  sum_lines(check, lines_of<SquaredDistance>(), shape,
            {.in = {as_lines(prediction), as_lines(target)}, .result = {loss.view(-1)}, .settings = {{factor}}});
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
                        {.scalar = {2 * pooling(prediction, grad, reduction).second}});
  return out;
}

void check_bce(const Check& check, const Tensor& logits, const Tensor& target, const OptionalTensor& mask,
               double pos_weight) {
  check.has_rows("logits", logits);
  check_target(check, target, logits);
  check.mask("mask", mask, logits.sym_sizes());
  check.finite("pos_weight", pos_weight);
}

Tensor bce_with_logits(const Tensor& logits, const Tensor& target, const OptionalTensor& mask, double pos_weight) {
  const Check check("bce_with_logits", "logits", logits);
  check_bce(check, logits, target, mask, pos_weight);
  const Tensor loss = allocate(logits, leading_shape(logits), arithmetic_type(logits));
  if (check.fake()) return loss;
  sum_lines(check, lines_of<Bce>(), logits.sizes(),
            {.in = {logits, target, {mask, 1}}, .result = {loss}, .settings = {{pos_weight}}});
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
  run_lines(
      check, lines_of<BceBackward>(), logits.sizes(),
      {{logits, target, {mask, 1}}, {grad}, {out}, {}, {{pos_weight}, {of_target}}, false, chunk_length(check, false)});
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
