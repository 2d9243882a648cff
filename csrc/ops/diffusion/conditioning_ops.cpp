// Conditioning: modulation, and the timestep embedding.
#include <cmath>
#include <numbers>

#include "host/library.h"
#include "host/reduction.h"
#include "ops/diffusion/modulate_pointwise.h"
#include "ops/diffusion/modulate_reduction.h"
#include "ops/diffusion/timestep_gpu.h"

namespace bt {
namespace {

void check_vectors(const Check& check, const char* name, const Tensor& t, const Tensor& x) {
  check.rank("x", x, 3, "[B, L, D]");
  check.floating(name, t);
  if (t.dim() == 1) {
    check.shape(name, t, {x.sym_size(2)});
  } else {
    check.shape(name, t, {x.sym_size(0), x.sym_size(2)});
  }
}

Tensor modulate(const Tensor& x, const Tensor& scale, const Tensor& shift) {
  const Check check("modulate", "x", x);
  check_vectors(check, "scale", scale, x);
  check_vectors(check, "shift", shift, x);
  const Tensor y = allocate(x);
  if (!check.fake())
    pointwise<Modulate>(check, y.sizes(), {y}, {x, scale.unsqueeze(-2), shift.unsqueeze(-2)}, {.scalar = {1.0}});
  return y;
}

Tensor broadcast_mul(const Tensor& x, const Tensor& gate) {
  const Check check("broadcast_mul", "x", x);
  check_vectors(check, "gate", gate, x);
  const Tensor y = allocate(x);
  // Adding -0 changes nothing, not even the sign of a zero.
  if (!check.fake())
    pointwise<Modulate>(check, y.sizes(), {y}, {x, gate.unsqueeze(-2), PointwiseArg(-0.0)}, {.scalar = {-0.0}});
  return y;
}

// Of x (offset + scale) + shift: the gradient of x, and for each sample those of the scale and the shift, unrounded.
std::tuple<Tensor, Tensor, Tensor> modulate_backward(const Tensor& grad, const Tensor& x, const Tensor& scale,
                                                     double offset) {
  const Check check("_modulate_backward", "x", x);
  check_vectors(check, "scale", scale, x);
  check.same_dtype_and_shape("grad", grad, x);
  const Tensor grad_x = allocate(x), grad_scale = allocate(x, {x.sym_size(0), x.sym_size(2)}, arithmetic_type(x));
  const Tensor grad_shift = allocate(grad_scale);
  if (!check.fake()) {
    run_chunked_sum(check, reduction_kernels<ModulateBackward>(), x.mT().sizes(),
                    {.in = {grad.mT(), x.mT()},
                     .slice_in = {scale},
                     .out = {grad_x.mT()},
                     .result = {grad_scale, grad_shift},
                     .settings = {.scalar = {offset}},
                     .across = x.size(2) > 1});
  }
  return {grad_x, grad_scale, grad_shift};
}

void embed_on_gpu(const TimestepParams& p, double log_ratio, const Tensor& steps, const Tensor& embedding) {
  for (i64 first = 0; first < p.dim / 2; first += gpu::kTimestepSlice) {
    gpu::TimestepSliceParams slice = {p, first, min<i64>(gpu::kTimestepSlice, p.dim / 2 - first), {}, {}};
    for (i64 i = 0; i < slice.count; ++i) {
      const double frequency = std::exp(double(first + i) * log_ratio) / (2 * std::numbers::pi);
      slice.high[i] = float(frequency);
      slice.low[i] = float(frequency - float(frequency));
    }
    gpu::launch<gpu::EmbedTimesteps>(ceil_div(p.rows * slice.count, gpu::kFlatThreads), slice, steps, embedding);
  }
}

Tensor timestep_embedding(const Tensor& timesteps, i64 dim, double max_period, bool flip_sin_to_cos,
                          double freq_shift) {
  const Check check("timestep_embedding", "timesteps", timesteps, Check::NoActivations{});
  check.real_dtype("timesteps", timesteps.scalar_type());
  check.that(timesteps.scalar_type() != at::kBool, "timesteps", "must be numbers, got bool");
  check.that(dim >= 0, "dim", "must not be negative, got ", dim);
  check.that(max_period > 0 && std::isfinite(max_period), "max_period", "must be finite and positive, got ",
             max_period);
  const i64 count = dim / 2;
  check.that(std::isfinite(freq_shift) && (count == 0 || freq_shift < double(count)), "freq_shift",
             "must be finite and less than the ", count, " frequencies, got ", freq_shift);
  Shape shape(timesteps.sym_sizes().begin(), timesteps.sym_sizes().end());
  shape.push_back(dim);
  const Tensor embedding = allocate(timesteps, shape, arithmetic_type(timesteps));
  if (check.fake() || embedding.numel() == 0) return embedding;

  if (dim % 2) embedding.select(-1, -1).zero_();
  const double log_ratio = -std::log(max_period) / (double(count) - freq_shift);
  const TimestepParams p = {timesteps.numel(),
                            dim,
                            flip_sin_to_cos ? count : 0,
                            flip_sin_to_cos ? 0 : count,
                            element_type(timesteps.scalar_type()),
                            dtype_of(embedding),
                            real(log_ratio)};
  const Tensor steps = timesteps.contiguous();
  if (check.on_cpu()) {
    cpu::launch(cpu::embed_timesteps, p, steps, embedding);
  } else {
    embed_on_gpu(p, log_ratio, steps, embedding);
  }
  return embedding;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  define(m, "modulate(Tensor x, Tensor scale, Tensor shift) -> Tensor", modulate);
  define(m, "broadcast_mul(Tensor x, Tensor gate) -> Tensor", broadcast_mul);
  define(m, "_modulate_backward(Tensor grad, Tensor x, Tensor scale, float offset) -> (Tensor, Tensor, Tensor)",
         modulate_backward);
  define(m,
         "timestep_embedding(Tensor timesteps, int dim, float max_period=10000., bool flip_sin_to_cos=True, float "
         "freq_shift=0.) -> Tensor",
         timestep_embedding);
}

}  // namespace bt
