#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>

#include "host/gemm.h"
#include "host/library.h"
#include "host/settings.h"
#include "ops/linear/linear_gpu.h"
#include "ops/linear/linear_ops.h"
#include "ops/linear/route.h"
#include "ops/pointwise/activation_ops.h"

namespace bt {
namespace {

struct Call {
  const Check& check;
  const Tensor& x;
  const Tensor& weight;
  const OptionalTensor& bias;
  Activation activation;
  Tensor y, pre;
};

// On a CPU ATen's GEMM means the same only for one dtype, and rounds a half result before any activation.
bool suits_aten(const Call& c) {
  const i64 rows = row_count(c.x);
  if (!c.check.on_cpu()) return use_aten(rows > gpu::kGemvMostRows || c.weight.stride(1) != 1);
  const at::ScalarType dtype = c.x.scalar_type();
  if (c.weight.scalar_type() != dtype || c.y.scalar_type() != dtype) return false;
  if (given(c.bias) && c.bias->scalar_type() != dtype) return false;
  if (c.activation != kIdentity && dtype != arithmetic_type(c.x)) return false;
  return use_aten(aten_is_faster_on_cpu(dtype, {1, rows, c.weight.size(0), c.weight.size(1), c.weight.stride(1) == 1}));
}

Tensor as_matrix(const Tensor& t) { return t.defined() ? t.reshape({row_count(t), t.size(-1)}) : t; }

void linear_with_aten(const Call& c) {
  const Tensor x = as_matrix(c.x);
  if (!c.check.on_cpu()) {
    // As in our tiles, a float32 weight with half activations is rounded to theirs.
    const Epilogue epilogue = {.bias = c.bias, .activation = c.activation, .pre = as_matrix(c.pre)};
    return product_by_aten(x, c.weight.to(x.scalar_type()).t(), epilogue, as_matrix(c.y));
  }
  const Tensor& product = c.pre.defined() ? c.pre : c.y;
  Tensor out = as_matrix(product);
  if (given(c.bias)) {
    at::addmm_out(out, *c.bias, x, c.weight.t());
  } else {
    at::mm_out(out, x, c.weight.t());
  }
  activate_into(c.check, c.activation, product, c.y);
}

void linear_with_own(const Call& c) {
  // The CPU's loaders transpose as they pack; a GPU's need consecutive values to coalesce.
  const bool on_cpu = c.check.on_cpu();
  const TensorOperand x = as_rows(c.x, /*any_step=*/on_cpu), weight = as_rows(c.weight, /*any_step=*/on_cpu);
  const Operand y = as_rows(c.y).operand;
  const LinearParams p = {row_count(c.x),
                          c.weight.size(0),
                          c.weight.size(1),
                          x.operand,
                          weight.operand,
                          describe(c.bias),
                          y,
                          c.pre.defined() ? y : Operand{},
                          c.activation};
  if (on_cpu) return cpu::launch(cpu::linear, p, x, weight, c.bias, c.y, c.pre);

  if (p.rows > gpu::kGemvMostRows) {
    const Epilogue epilogue = {.bias = c.bias, .activation = c.activation, .pre = as_matrix(c.pre)};
    return product_by_gemm(p.x.dtype, p.depth, epilogue, as_matrix(c.y),
                           [&]<typename T>(T, auto side, gpu::GemmShape shape, const Tensor& partials) {
                             gpu::launch<gpu::LinearTiled<T, side>>(gemm_blocks(shape, side), {p, shape}, x, weight,
                                                                    c.bias, c.y, c.pre, partials);
                           });
  }
  gpu::with_storage_type(p.weight.dtype, [&]<typename W>(W) {
    const i64 blocks = gpu::gemv_blocks(p.rows, p.outputs);
    if (p.rows == 1) {
      gpu::launch<gpu::LinearFewRows<W, 1>>(blocks, p, x, weight, c.bias, c.y, c.pre);
    } else {
      gpu::launch<gpu::LinearFewRows<W, 4>>(blocks, p, x, weight, c.bias, c.y, c.pre);
    }
  });
}

void compute(const Call& c) {
  if (c.check.fake() || c.y.numel() == 0) return;
  if (suits_aten(c)) {
    linear_with_aten(c);
  } else {
    linear_with_own(c);
  }
}

// Returns y and, if it is kept and differs from y, the activation's argument. An `unrounded` y has the
// arithmetic type.
std::tuple<Tensor, Tensor> project(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                                   std::string_view activation, bool keep_pre, bool unrounded) {
  const Check check("linear", "x", x);
  check.has_last_dim("x", x);
  check.floating("weight", weight);
  check.rank("weight", weight, 2, "[out, in]");
  check.shape("weight", weight, {weight.sym_size(0), x.sym_size(-1)});
  check.floating("bias", bias, {weight.sym_size(0)});
  const Tensor y = allocate(x, with_last(x, weight.sym_size(0)), unrounded ? arithmetic_type(x) : x.scalar_type());
  Call call = {check, x, weight, bias, check.activation("activation", activation), y, {}};
  if (keep_pre && call.activation != kIdentity) call.pre = allocate(call.y);
  compute(call);
  return {std::move(call.y), std::move(call.pre)};
}

std::tuple<Tensor, Tensor> linear_forward(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                                          std::string_view activation, bool unrounded) {
  const auto [y, pre] = project(x, weight, bias, activation, true, unrounded);
  return {y, pre.defined() ? pre : empty_placeholder(x)};
}

}  // namespace

Tensor linear(const Tensor& x, const Tensor& weight, const OptionalTensor& bias, std::string_view activation) {
  return std::get<0>(project(x, weight, bias, activation, false, false));
}

void linear_into(const Check& check, const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                 const Tensor& y) {
  compute({check, x, weight, bias, kIdentity, y, {}});
}

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  define(m, "linear(Tensor x, Tensor weight, Tensor? bias=None, str activation=\"none\") -> Tensor", linear);
  define(m,
         "_linear_forward(Tensor x, Tensor weight, Tensor? bias, str activation, bool unrounded=False) -> (Tensor, "
         "Tensor)",
         linear_forward);
}

}  // namespace bt
