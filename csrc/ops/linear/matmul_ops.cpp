#include <ATen/ops/matmul.h>

#include "host/library.h"
#include "host/settings.h"
#include "ops/linear/linear.h"
#include "ops/linear/linear_ops.h"
#include "ops/linear/route.h"

namespace bt {
namespace {

// The dimensions before the matrices, broadcast.
Shape batch_shape(const Check& check, const Tensor& a, const Tensor& b) {
  Shape shape;
  for (i64 d = -max(a.dim(), b.dim()); d < -2; ++d) {
    const SymInt left = a.dim() + d < 0 ? 1 : a.sym_size(d), right = b.dim() + d < 0 ? 1 : b.sym_size(d);
    const bool left_repeats = TORCH_GUARD_OR_FALSE(left.sym_eq(1));
    check.that(left_repeats || TORCH_GUARD_OR_FALSE(right.sym_eq(1)) || holds(left.sym_eq(right)), "b",
               "must have batch dimensions that broadcast with those of a ", a.sym_sizes(), ", got shape ",
               b.sym_sizes());
    shape.push_back(left_repeats ? right : left);
  }
  return shape;
}

// Operands of two dtypes are widened, because ATen's GEMM takes one.
Tensor matmul_with_aten(const Tensor& a, const Tensor& b) {
  const at::ScalarType dtype = c10::promoteTypes(a.scalar_type(), b.scalar_type());
  return at::matmul(a.to(dtype), b.to(dtype)).to(a.scalar_type()).contiguous();
}

// Both operands are matrices, or batches of them.
void matmul_with_own(Tensor a, Tensor b, const Tensor& y, at::IntArrayRef batch) {
  const i64 depth = a.size(-1), columns = b.size(-1);
  i64 rows = a.size(-2), inner = batch.empty() ? 1 : batch.back(), outer = c10::multiply_integers(batch) / inner;
  const auto as_batch = [&](const Tensor& t) {
    std::vector<int64_t> shape(batch.begin(), batch.end());
    for (const int dim : {-2, -1}) shape.push_back(t.size(dim));
    return t.expand(shape).reshape({outer, inner, t.size(-2), t.size(-1)});
  };
  if (b.numel() == depth * columns && depth > 0) {
    // One right operand is packed once for all the rows.
    rows *= std::exchange(outer, 1) * std::exchange(inner, 1);
    a = a.reshape({1, 1, rows, depth});
    b = b.view({1, 1, depth, columns});
  } else {
    a = as_batch(a);
    b = as_batch(b);
  }
  const Operand out = {{inner * rows * columns, rows * columns, columns}, 1, dtype_of(y), false};
  cpu::launch(cpu::matmul, MatmulParams{outer, inner, rows, columns, depth, describe(a), describe(b), out}, a, b, y);
}

}  // namespace

Tensor matmul(const Tensor& a, const Tensor& b) {
  const Check check("matmul", "a", a);
  check.has_last_dim("a", a);
  check.floating("b", b);
  check.has_last_dim("b", b);
  check.that(b.sym_size(b.dim() > 1 ? -2 : 0).sym_eq(a.sym_size(-1)), "b", "must have ", a.sym_size(-1),
             " rows for a of shape ", a.sym_sizes(), ", got shape ", b.sym_sizes());
  Shape shape = batch_shape(check, a, b);
  const size_t batch_dims = shape.size();
  if (a.dim() > 1) shape.push_back(a.sym_size(-2));
  if (b.dim() > 1) shape.push_back(b.sym_size(-1));
  if (check.fake()) return allocate(a, shape);

  const i64 count = b.dim() <= 2 ? 1 : c10::multiply_integers(C10_AS_INTARRAYREF_SLOW(shape).slice(0, batch_dims));
  const ProductShape product = {count,
                                b.dim() <= 2  ? row_count(a)
                                : a.dim() > 1 ? a.size(-2)
                                              : 1,
                                b.dim() > 1 ? b.size(-1) : 1, a.size(-1), b.stride(b.dim() > 1 ? -2 : 0) == 1};
  if (!check.on_cpu() ||
      (a.scalar_type() == b.scalar_type() && use_aten(aten_is_faster_on_cpu(a.scalar_type(), product)))) {
    return matmul_with_aten(a, b);
  }
  const Tensor y = allocate(a, shape);
  if (y.numel() > 0)
    matmul_with_own(a.dim() > 1 ? a : a.unsqueeze(0), b.dim() > 1 ? b : b.unsqueeze(1), y,
                    y.sizes().slice(0, batch_dims));
  return y;
}

TORCH_LIBRARY_FRAGMENT(brotensor, m) { define(m, "matmul(Tensor a, Tensor b) -> Tensor", matmul); }

}  // namespace bt
