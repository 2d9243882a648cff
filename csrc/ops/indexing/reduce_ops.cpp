#include <cmath>

#include "host/library.h"
#include "host/reduction.h"
#include "ops/indexing/reduce_reduction.h"
#include "ops/indexing/top_k_gpu.h"

namespace bt {
namespace {

Tensor sum_rows(const Tensor& x) {
  const Check check("sum_rows", "x", x);
  check.has_last_dim("x", x);
  const Tensor sums = allocate(x, leading_shape(x));
  if (!check.fake()) sum_last_dim(check, x, sums);
  return sums;
}

// One value for each column of each matrix.
Tensor allocate_columns(const Check& check, const Tensor& x) {
  check.that(x.dim() >= 2, "x", "must have at least two dimensions, got shape ", x.sym_sizes());
  Shape shape = leading_shape(x);
  shape.back() = x.sym_size(-1);
  return allocate(x, shape);
}

Tensor sum_cols(const Tensor& x) {
  const Check check("sum_cols", "x", x);
  const Tensor sums = allocate_columns(check, x);
  if (!check.fake()) sum_last_dim(check, x.mT(), sums, x.size(-1) > 1);
  return sums;
}

Tensor masked_mean_pool(const Tensor& x, const OptionalTensor& mask) {
  const Check check("masked_mean_pool", "x", x);
  const Tensor means = allocate_columns(check, x);
  check.mask("mask", mask, leading_shape(x));
  if (check.fake()) return means;
  Tensor kept, counts;
  if (given(mask)) {
    kept = mask->expand(x.sizes().slice(0, x.dim() - 1)).unsqueeze(-2);
    sum_last_dim(check, kept, counts = allocate(x, leading_shape(kept), arithmetic_type(x)));
  }
  const Tensor slices = x.mT();
  run_chunked_sum(check, reduction_kernels<MaskedMean>(), slices.sizes(),
                  {.in = {slices, {kept, 1}},
                   .slice_in = {{counts, double(x.size(-2))}},
                   .result = {means},
                   .across = x.size(-1) > 1});
  return means;
}

Tensor rows_count_above(const Tensor& x, double low, double high) {
  const Check check("rows_count_above", "x", x);
  check.has_last_dim("x", x);
  const Tensor counts = allocate(x, with_last(x, 2), at::kInt);
  if (check.fake()) return counts;
  check.that(x.size(-1) <= INT32_MAX, "x", "must have rows of under 2^31 values, got ", x.size(-1));
  run_chunked_sum(check, reduction_kernels<CountAbove>(), x.sizes(),
                  {.in = {x},
                   .result = {counts.select(-1, 0), counts.select(-1, 1)},
                   .settings = {.scalar = {round_for_comparison(low, x), round_for_comparison(high, x)}}});
  return counts;
}

void launch_top_k(const TopKParams& p, i64 part_width, const TensorOperand& x, const Tensor& origins,
                  const Tensor& values, const Tensor& indices) {
  const gpu::TopKPartsParams s = {p, p.width / part_width, part_width, origins.defined()};
  if (p.k <= gpu::kMaxKByPasses) {
    gpu::launch<gpu::TopKByPasses>(gpu::row_blocks(p.rows * s.parts, part_width), s, x, origins, values, indices);
  } else {
    gpu::launch<gpu::TopKByRadix>(p.rows * s.parts, s, x, origins, values, indices);
  }
}

void find_top_k_on_gpu(const TopKParams& p, const TensorOperand& x, const Tensor& values, const Tensor& indices) {
  // A part is about as long as all the candidates together, so that both launches have the same work for a block.
  const i64 part_width = round_up(i64(std::sqrt(p.width * p.k)), gpu::kRowThreads * gpu::kPack);
  const i64 parts = p.width / part_width;
  if (!gpu::is_worth_splitting(p.rows, p.width) || parts < 2) return launch_top_k(p, p.width, x, {}, values, indices);

  const TensorOperand candidates = as_rows(allocate(x.tensor, {p.rows, parts * p.k}));
  const Tensor origins = allocate(x.tensor, {p.rows, parts * p.k}, at::kLong);
  launch_top_k({p.rows, p.width, p.k, p.x, true}, part_width, x, {}, candidates.tensor, origins);
  launch_top_k({p.rows, parts * p.k, p.k, candidates.operand, p.with_values}, parts * p.k, candidates, origins, values,
               indices);
}

// `values` may be undefined.
void find_top_k(const Check& check, const Tensor& x, i64 k, const Tensor& values, const Tensor& indices) {
  if (check.fake() || indices.numel() == 0) return;
  const TensorOperand rows = as_rows(x, /*any_step=*/true);
  const TopKParams p = {row_count(x), x.size(-1), k, rows.operand, values.defined()};
  if (check.on_cpu()) return cpu::launch(cpu::top_k, p, rows, values, indices);
  check.that(p.width <= INT32_MAX, "x", "must have rows of under 2^31 values on a GPU, got ", p.width);
  if (k <= gpu::kMaxKByRadix) return find_top_k_on_gpu(p, rows, values, indices);
  const auto [sorted, order] = x.sort(/*stable=*/true, -1, /*descending=*/true);
  values.copy_(sorted.narrow(-1, 0, k));
  indices.copy_(order.narrow(-1, 0, k));
}

Tensor argmax_rows(const Tensor& x) {
  const Check check("argmax_rows", "x", x);
  check.has_last_dim("x", x);
  check.that(x.sym_size(-1).sym_gt(0), "x", "must have a value in each row, got shape ", x.sym_sizes());
  const Tensor indices = allocate(x, leading_shape(x), at::kLong);
  find_top_k(check, x, 1, {}, indices);
  return indices;
}

std::tuple<Tensor, Tensor> top_k_rows(const Tensor& x, i64 k) {
  const Check check("top_k_rows", "x", x);
  check.has_last_dim("x", x);
  check.that(k >= 0 && holds(x.sym_size(-1).sym_ge(k)), "k", "must be from 0 to the ", x.sym_size(-1),
             " values of a row, got ", k);
  const Tensor values = allocate(x, with_last(x, k)), indices = allocate(x, with_last(x, k), at::kLong);
  find_top_k(check, x, k, values, indices);
  return {values, indices};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  define(m, "sum_rows(Tensor x) -> Tensor", sum_rows);
  define(m, "sum_cols(Tensor x) -> Tensor", sum_cols);
  define(m, "masked_mean_pool(Tensor x, Tensor? mask=None) -> Tensor", masked_mean_pool);
  define(m, "rows_count_above(Tensor x, float low, float high) -> Tensor", rows_count_above);
  define(m, "argmax_rows(Tensor x) -> Tensor", argmax_rows);
  define(m, "top_k_rows(Tensor x, int k) -> (Tensor, Tensor)", top_k_rows);
}

}  // namespace bt
