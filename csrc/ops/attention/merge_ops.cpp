#include "host/library.h"
#include "ops/attention/merge_gpu.h"
#include "ops/attention/operands.h"

namespace bt {
namespace {

void check_lse(const Check& check, const char* name, const Tensor& lse, const Tensor& out) {
  check.dtype(name, lse, arithmetic_type(out));
  check.shape(name, lse, lse_shape(out));
}

void check_parts(const Check& check, const Tensor& out_a, const Tensor& lse_a, const Tensor& out_b,
                 const Tensor& lse_b) {
  check.that(out_a.dim() == 3 || out_a.dim() == 4, "out_a", "must be [B, L, H, D] or [total, H, D], got shape ",
             out_a.sym_sizes());
  check_lse(check, "lse_a", lse_a, out_a);
  check.floating("out_b", out_b);
  check.shape("out_b", out_b, out_a.sym_sizes());
  check_lse(check, "lse_b", lse_b, out_a);
}

TensorOperand as_batch(const Tensor& t) { return with_unit_step(t.dim() == 3 ? t.unsqueeze(0) : t); }

MergeParams describe_parts(const TensorOperand& a, const Tensor& lse_a, const TensorOperand& b, const Tensor& lse_b,
                           const Tensor& lse) {
  return {lse.numel(), a.tensor.size(1),    a.tensor.size(2),    a.tensor.size(3),  a.operand, b.operand,
          {},          describe_lse(lse_a), describe_lse(lse_b), describe_lse(lse), {}};
}

std::tuple<Tensor, Tensor> merge_attention(const Tensor& out_a, const Tensor& lse_a, const Tensor& out_b,
                                           const Tensor& lse_b) {
  const Check check("merge_attention", "out_a", out_a);
  check_parts(check, out_a, lse_a, out_b, lse_b);
  const Tensor out = allocate(out_a), lse = allocate(lse_a);
  if (check.fake() || lse.numel() == 0) return {out, lse};

  const TensorOperand a = as_batch(out_a), b = as_batch(out_b);
  const MergeParams p = describe_parts(a, lse_a, b, lse_b, lse);
  if (check.on_cpu()) {
    cpu::launch(cpu::merge_parts, p, a, lse_a, b, lse_b, out, lse);
  } else {
    gpu::launch<gpu::MergeParts>(gpu::MergeParts::blocks(p), p, a, lse_a, b, lse_b, out, lse);
  }
  return {out, lse};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> merge_attention_backward(const Tensor& grad, const Tensor& grad_lse,
                                                                    const Tensor& out_a, const Tensor& lse_a,
                                                                    const Tensor& out_b, const Tensor& lse_b) {
  const Check check("_merge_attention_backward", "out_a", out_a);
  check_parts(check, out_a, lse_a, out_b, lse_b);
  check.same_dtype_and_shape("grad", grad, out_a);
  check_lse(check, "grad_lse", grad_lse, out_a);
  const Tensor grad_a = allocate(out_a), grad_b = allocate(out_b);
  const Tensor grad_lse_a = allocate(lse_a), grad_lse_b = allocate(lse_b);
  if (check.fake() || lse_a.numel() == 0) return {grad_a, grad_lse_a, grad_b, grad_lse_b};

  const TensorOperand a = as_batch(out_a), b = as_batch(out_b), upstream = as_batch(grad);
  MergeParams p = describe_parts(a, lse_a, b, lse_b, grad_lse_a);
  p.grad = upstream.operand;
  p.grad_lse = describe_lse(grad_lse);
  if (check.on_cpu()) {
    cpu::launch(cpu::merge_parts_backward, p, a, lse_a, b, lse_b, upstream, grad_lse, grad_a, grad_lse_a, grad_b,
                grad_lse_b);
  } else {
    gpu::launch<gpu::MergePartsBackward>(gpu::row_blocks(p.rows, p.width), p, a, lse_a, b, lse_b, upstream, grad_lse,
                                         grad_a, grad_lse_a, grad_b, grad_lse_b);
  }
  return {grad_a, grad_lse_a, grad_b, grad_lse_b};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  define(m, "merge_attention(Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b) -> (Tensor, Tensor)",
         merge_attention);
  define(m,
         "_merge_attention_backward(Tensor grad, Tensor grad_lse, Tensor out_a, Tensor lse_a, Tensor out_b, "
         "Tensor lse_b) -> (Tensor, Tensor, Tensor, Tensor)",
         merge_attention_backward);
}

}  // namespace bt
