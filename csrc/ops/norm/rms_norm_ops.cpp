#include "ops/norm/rms_norm_ops.h"

#include "host/library.h"
#include "host/reduction.h"
#include "ops/norm/rms_norm_gpu.h"

namespace bt {
namespace {

void check_weight(const Check& check, const Tensor& x, const OptionalTensor& weight, double weight_offset) {
  check.has_last_dim("x", x);
  check.floating("weight", weight, {x.sym_size(-1)});
  check.finite("weight_offset", weight_offset);
  check.that(given(weight) || weight_offset == 0, "weight_offset", "needs a weight to be added to, got ",
             weight_offset);
}

struct Normed {
  Tensor y, sum, rstd;
};

// What the squares of a row are reduced to. A pixel norm is an RMS norm by another name.
enum class Squares { mean, sum, pixel };

// Whether a GPU's dense kernels can take these rows, of which all but the first may be absent.
bool suits_dense(i64 width, const Operand& weight, std::initializer_list<Operand> rows) {
  const DType dtype = rows.begin()->dtype;
  const auto suits = [&](const Operand& t) {
    return t.dtype == kAbsent || (t.dtype == dtype && gpu::is_dense(t, width));
  };
  return width > 0 && width <= gpu::kMaxHeldWidth && gpu::suits_as_weights(weight.dtype, weight.vectorizable, dtype) &&
         std::ranges::all_of(rows, suits);
}

Normed normalise(Squares squares, const Tensor& x, const OptionalTensor& residual, const OptionalTensor& weight,
                 double eps, double weight_offset, bool keep_rstd) {
  const char* names[] = {residual ? "add_rms_norm" : "rms_norm", "l2_norm", "pixel_norm"};
  const Check check(names[int(squares)], "x", x);
  check_weight(check, x, weight, weight_offset);
  check.at_least("eps", eps, 0);
  if (residual) {
    check.floating("residual", *residual);
    check.shape("residual", *residual, x.sym_sizes());
  }
  Normed out = {allocate(x), residual ? allocate(x) : Tensor(),
                keep_rstd ? allocate(x, leading_shape(x), arithmetic_type(x)) : Tensor()};
  if (check.fake()) return out;

  const TensorOperand rows = as_rows(x), residuals = as_rows(residual);
  const RmsNormParams p = {.rows = row_count(x),
                           .width = x.size(-1),
                           .divisor = squares == Squares::sum ? 1 : x.size(-1),
                           .x = rows.operand,
                           .residual = residuals.operand,
                           .weight = describe(weight),
                           .y = as_rows(out.y).operand,
                           .sum = residual ? as_rows(out.sum).operand : Operand{},
                           .eps = real(eps),
                           .weight_offset = real(weight_offset),
                           .keep_rstd = keep_rstd};
  if (p.width == 0 && !keep_rstd) return out;
  if (check.on_cpu()) {
    cpu::launch(cpu::rms_norm, p, rows, residuals, weight, out.y, out.sum, out.rstd);
  } else if (suits_dense(p.width, p.weight, {p.x, p.residual})) {
    gpu::with_storage_type(p.x.dtype, [&]<typename T>(T) {
      gpu::launch<gpu::DenseRmsNorm<T>>(gpu::row_blocks(p.rows, p.width), p, rows, residuals, weight, out.y, out.sum,
                                        out.rstd);
    });
  } else {
    gpu::launch<gpu::RmsNorm>(gpu::row_blocks(p.rows, p.width), p, rows, residuals, weight, out.y, out.sum, out.rstd);
  }
  return out;
}

std::tuple<Tensor, Tensor> add_rms_norm(const Tensor& x, const Tensor& residual, const OptionalTensor& weight,
                                        double eps, double weight_offset) {
  Normed out = normalise(Squares::mean, x, residual, weight, eps, weight_offset, false);
  return {std::move(out.y), std::move(out.sum)};
}

std::tuple<Tensor, Tensor, Tensor> rms_norm_forward(const Tensor& x, const OptionalTensor& residual,
                                                    const OptionalTensor& weight, double eps, double weight_offset,
                                                    bool as_pixel_norm) {
  const Normed out =
      normalise(as_pixel_norm ? Squares::pixel : Squares::mean, x, residual, weight, eps, weight_offset, true);
  return {out.y, residual ? out.sum : empty_placeholder(x), out.rstd};
}

std::tuple<Tensor, Tensor> normalise_backward(Squares squares, const Tensor& grad, const OptionalTensor& grad_sum,
                                              const Tensor& x, const OptionalTensor& weight, const Tensor& rstd,
                                              double weight_offset, bool weight_grad) {
  const Check check(squares == Squares::sum ? "_l2_norm_backward" : "_rms_norm_backward", "x", x);
  check_weight(check, x, weight, weight_offset);
  check.same_dtype_and_shape("grad", grad, x);
  if (given(grad_sum)) check.same_dtype_and_shape("grad_sum", *grad_sum, x);
  check.dtype("rstd", rstd, arithmetic_type(x));
  check.shape("rstd", rstd, leading_shape(x));
  check.that(given(weight) || !weight_grad, "weight_grad", "needs a weight, got None");
  const Tensor grad_x = allocate(x), grad_weight = weight_grad ? allocate(*weight) : empty_placeholder(x);
  if (check.fake()) return {grad_x, grad_weight};
  if (x.numel() == 0) return {grad_x, grad_weight.zero_()};

  const i64 count = row_count(x), width = x.size(-1);
  TensorOperand grads = as_rows(grad), grad_sums = as_rows(grad_sum), rows = as_rows(x), gains = as_rows(weight);
  // The dense kernel sums the weight's gradient in another order, so the shapes and dtypes alone decide for it.
  const bool dense = !check.on_cpu() && width % gpu::kPack == 0 && width <= gpu::kMaxHeldWidth &&
                     gpu::suits_as_weights(gains.operand.dtype, true, rows.operand.dtype);
  for (TensorOperand* t : {&grads, &grad_sums, &rows, &gains}) {
    if (dense && t->tensor.defined() && !gpu::is_dense(t->operand, width))
      *t = as_rows(allocate(t->tensor).copy_(t->tensor));
  }
  constexpr i64 kDenseBlocks = 256;
  const i64 chunks = !dense        ? chunks_for(check, count, width)
                     : weight_grad ? min(count, kDenseBlocks * gpu::kRowThreads >> gpu::team_bits(width))
                                   : count;
  const Tensor partials = weight_grad ? allocate(x, {chunks, width}, arithmetic_type(x)) : Tensor();
  const Tensor rstds = rstd.contiguous();
  const RmsNormBackwardParams p = {.rows = count,
                                   .width = width,
                                   .divisor = squares == Squares::sum ? 1 : width,
                                   .chunks = chunks,
                                   .grad = grads.operand,
                                   .grad_sum = grad_sums.operand,
                                   .x = rows.operand,
                                   .weight = gains.operand,
                                   .grad_x = as_rows(grad_x).operand,
                                   .partials = weight_grad ? describe(partials) : Operand{},
                                   .weight_offset = real(weight_offset)};
  if (check.on_cpu()) {
    cpu::launch(cpu::rms_norm_backward, p, grads, grad_sums, rows, gains, rstds, grad_x, partials);
  } else if (dense) {
    gpu::with_storage_type(p.x.dtype, [&]<typename T>(T) {
      gpu::launch<gpu::DenseRmsNormBackward<T>>(gpu::row_blocks(chunks, width), p, grads, grad_sums, rows, gains, rstds,
                                                grad_x, partials);
    });
  } else {
    gpu::launch<gpu::RmsNormBackward>(gpu::row_blocks(count, width), p, grads, grad_sums, rows, gains, rstds, grad_x);
    if (weight_grad)
      gpu::launch<gpu::RmsNormWeightPartials>(chunks * ceil_div(width, gpu::kStrip), p, grads, rows, rstds, partials);
  }
  if (weight_grad) sum_chunks(check, partials, grad_weight);
  return {grad_x, grad_weight};
}

std::tuple<Tensor, Tensor> rms_norm_backward(const Tensor& grad, const OptionalTensor& grad_sum, const Tensor& x,
                                             const OptionalTensor& weight, const Tensor& rstd, double weight_offset,
                                             bool weight_grad) {
  return normalise_backward(Squares::mean, grad, grad_sum, x, weight, rstd, weight_offset, weight_grad);
}

Tensor pixel_norm(const Tensor& x, double eps) { return normalise(Squares::pixel, x, {}, {}, eps, 0, false).y; }

Tensor l2_norm(const Tensor& x, double eps) { return normalise(Squares::sum, x, {}, {}, eps, 0, false).y; }

}  // namespace

Tensor rms_norm(const Tensor& x, const OptionalTensor& weight, double eps, double weight_offset) {
  return normalise(Squares::mean, x, std::nullopt, weight, eps, weight_offset, false).y;
}

std::tuple<Tensor, Tensor> l2_norm_forward(const Tensor& x, double eps) {
  const Normed out = normalise(Squares::sum, x, {}, {}, eps, 0, true);
  return {out.y, out.rstd};
}

Tensor l2_norm_backward(const Tensor& grad, const Tensor& x, const Tensor& rstd) {
  return std::get<0>(normalise_backward(Squares::sum, grad, {}, x, {}, rstd, 0, false));
}

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  define(m, "rms_norm(Tensor x, Tensor? weight=None, float eps=1e-06, float weight_offset=0.) -> Tensor", rms_norm);
  define(m,
         "add_rms_norm(Tensor x, Tensor residual, Tensor? weight=None, float eps=1e-06, float weight_offset=0.) "
         "-> (Tensor, Tensor)",
         add_rms_norm);
  define(m,
         "_rms_norm_forward(Tensor x, Tensor? residual, Tensor? weight, float eps, float weight_offset, "
         "bool as_pixel_norm=False) "
         "-> (Tensor, Tensor, Tensor)",
         rms_norm_forward);
  define(m,
         "_rms_norm_backward(Tensor grad, Tensor? grad_sum, Tensor x, Tensor? weight, Tensor rstd, "
         "float weight_offset, bool weight_grad) -> (Tensor, Tensor)",
         rms_norm_backward);
  define(m, "pixel_norm(Tensor x, float eps=1e-08) -> Tensor", pixel_norm);
  define(m, "l2_norm(Tensor x, float eps=1e-06) -> Tensor", l2_norm);
  define(m, "_l2_norm_forward(Tensor x, float eps) -> (Tensor, Tensor)", l2_norm_forward);
  define(m, "_l2_norm_backward(Tensor grad, Tensor x, Tensor rstd) -> Tensor", l2_norm_backward);
}

}  // namespace bt
