#include <algorithm>
#include <cmath>

#include "host/library.h"
#include "ops/audio/fsq_gpu.h"
#include "ops/audio/vq_gpu.h"

namespace bt {
namespace {

void search_on_gpu(VqParams p, const TensorOperand& x, const TensorOperand& codebook, const Tensor& out,
                   const Tensor& indices) {
  // A few vectors are searched in several parts, to fill the device. Each has at most a warp's worth of candidates.
  constexpr i64 kEnoughBlocks = 512, kMaxParts = gpu::kWarp / gpu::kCandidatesPerPart;
  const i64 bands = ceil_div(p.rows, gpu::kSmallGemm);
  p.parts = std::min({ceil_div(kEnoughBlocks, bands), ceil_div(p.codes, gpu::kSmallGemm), kMaxParts});
  const Tensor half_norms = allocate(out, {p.codes}, at::kFloat);
  const Tensor candidates = allocate(indices, {p.rows, p.parts * gpu::kCandidatesPerPart});
  gpu::launch<gpu::VqNorms>(gpu::row_blocks(p.codes, p.depth), p, codebook, half_norms);
  // Tiles are half only if that rounds neither operand.
  gpu::with_storage_type(p.x.dtype == p.codebook.dtype ? p.x.dtype : kF32, [&]<typename T>(T) {
    gpu::launch<gpu::VqSearch<T>>(bands * p.parts, p, x, codebook, half_norms, candidates);
  });
  gpu::launch<gpu::VqChoose>(ceil_div(p.rows, gpu::VqChoose::kRows), p, codebook, candidates, out, indices);
}

std::tuple<Tensor, Tensor> vq_encode(const Tensor& x, const Tensor& codebook) {
  const Check check("vq_encode", "x", x);
  check.has_last_dim("x", x);
  check.floating("codebook", codebook);
  check.rank("codebook", codebook, 2, "[K, D]");
  check.that(codebook.sym_size(1).sym_eq(x.sym_size(-1)), "codebook", "must have rows as long as x's, which is ",
             x.sym_size(-1), ", got shape ", codebook.sym_sizes());
  check.that(holds(codebook.sym_size(0).sym_ge(1)) && holds(codebook.sym_size(0).sym_le(kMaxCodes)), "codebook",
             "must have from 1 to 2^24 rows, got shape ", codebook.sym_sizes());
  const Tensor out = allocate(x), indices = allocate(x, leading_shape(x), at::kLong);
  if (check.fake()) return {out, indices};
  if (x.numel() == 0) return {out, indices.zero_()};

  const TensorOperand rows = as_rows(x),
                      codes = with_unit_step(check.on_cpu() ? codebook.to(arithmetic_type(x)) : codebook);
  const VqParams p = {row_count(x), codebook.size(0), x.size(-1), rows.operand, codes.operand, as_rows(out).operand, 1};
  if (check.on_cpu()) {
    cpu::launch(cpu::vq_encode, p, rows, codes, out, indices);
  } else {
    search_on_gpu(p, rows, codes, out, indices);
  }
  return {out, indices};
}

FsqParams check_fsq(const Check& check, const Tensor& x, at::IntArrayRef levels, double eps) {
  check.has_last_dim("x", x);
  const c10::SymIntArrayRef shown = c10::fromIntArrayRefUnchecked(levels);
  check.that(!levels.empty(), "levels", "must not be empty, got ", shown);
  i64 codes = 1;
  for (const i64 count : levels)
    check.that(count >= 2 && count <= 65536, "levels", "must be from 2 to 65536, got ", count);
  for (const i64 count : levels)
    check.that(!__builtin_mul_overflow(codes, count, &codes), "levels", "must make fewer than 2^63 codes, got ", shown);
  check.that(x.sym_size(-1).sym_eq(levels.size()), "x", "must end in a dimension for each of the ", levels.size(),
             " levels, got shape ", x.sym_sizes());
  check.that(eps >= 0 && eps < 1, "eps", "must be at least 0 and below 1, got ", eps);

  FsqParams p = {0, int(levels.size()), dtype_of(x), {}};
  for (int d = 0; d < p.dims; ++d) {
    const double range = (levels[d] - 1) * (1 - eps) / 2;
    p.level[d] = {real(range), real(levels[d] % 2 ? 0 : std::tan(0.5 / range)), int(levels[d])};
  }
  return p;
}

// Contiguous, and on a GPU aligned.
Tensor packed(const Check& check, const Tensor& t) {
  return check.on_cpu() || misalignment(t) == 0 ? t.contiguous() : t.clone(at::MemoryFormat::Contiguous);
}

template <bool kBackward>
void run_fsq(const Check& check, FsqParams& p, const Tensor& grad, const Tensor& x, const Tensor& out,
             const Tensor& indices) {
  if (check.fake() || x.numel() == 0) return;
  p.rows = row_count(x);
  const Tensor grads = kBackward ? packed(check, grad) : grad, values = packed(check, x);
  if (check.on_cpu()) return cpu::launch(cpu::fsq_quantize, p, grads, values, out, indices);
  gpu::launch<gpu::FsqQuantize<kBackward>>(ceil_div(p.rows, gpu::fsq_rows_per_block(p.dims)), p, grads, values, out,
                                           indices);
}

std::tuple<Tensor, Tensor> fsq_quantize(const Tensor& x, at::IntArrayRef levels, double eps) {
  const Check check("fsq_quantize", "x", x);
  FsqParams p = check_fsq(check, x, levels, eps);
  const Tensor out = allocate(x), indices = allocate(x, leading_shape(x), at::kLong);
  run_fsq<false>(check, p, {}, x, out, indices);
  return {out, indices};
}

Tensor fsq_quantize_backward(const Tensor& grad, const Tensor& x, at::IntArrayRef levels, double eps) {
  const Check check("_fsq_quantize_backward", "x", x);
  FsqParams p = check_fsq(check, x, levels, eps);
  check.same_dtype_and_shape("grad", grad, x);
  const Tensor grad_x = allocate(x);
  run_fsq<true>(check, p, grad, x, grad_x, {});
  return grad_x;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  define(m, "vq_encode(Tensor x, Tensor codebook) -> (Tensor, Tensor)", vq_encode);
  define(m, "fsq_quantize(Tensor x, int[] levels, float eps=0.001) -> (Tensor, Tensor)", fsq_quantize);
  define(m, "_fsq_quantize_backward(Tensor grad, Tensor x, int[] levels, float eps) -> Tensor", fsq_quantize_backward);
}

}  // namespace bt
