// Rows by index.
#include <cmath>

#include "host/library.h"
#include "ops/indexing/rows_gpu.h"

namespace bt {
namespace {

// As [dimension 0, all the others].
Tensor as_table(const Tensor& t) {
  return t.dim() == 2 ? t : t.reshape({t.size(0), c10::multiply_integers(t.sizes().slice(1))});
}

// The last dimensions of `rows` are one row of the table.
void gather(const Check& check, IndexOp op, const Tensor& table, const Tensor& indices, const Tensor& rows) {
  const Tensor dense = indices.contiguous();
  check.row_indices("indices", dense, table.size(0));
  if (rows.numel() == 0) return;
  const Operand out = {{table.size(1)}, 1, dtype_of(rows), misalignment(rows) == 0};
  const EmbeddingParams p = {dense.numel(), table.size(0), table.size(1), describe(table), out, dtype_of(dense), op};
  if (check.on_cpu()) return cpu::launch(cpu::embedding, p, table, dense, rows);
  gpu::launch<gpu::Embedding>(gpu::flat_blocks(p.count, p.width), p, table, dense, rows);
}

void scatter(const Check& check, IndexOp op, const Tensor& table, const Tensor& indices, const Tensor& given_rows) {
  if (given_rows.numel() == 0) return;
  Tensor dense = indices.contiguous().view(-1), order;
  if (!check.on_cpu() || (op != kScatter && table.element_size() == 2))
    std::tie(dense, order) = dense.sort(/*stable=*/true, 0, false);
  const TensorOperand rows = as_rows(given_rows);
  const EmbeddingParams p = {
      dense.numel(), table.size(0), table.size(1), describe(table), rows.operand, dtype_of(dense), op};
  if (check.on_cpu()) return cpu::launch(cpu::scatter_rows, p, rows, dense, order, table);

  // A thread adds up to two segments' rows and count / segment sums. A short call has no whole segment.
  constexpr i64 kFewRows = 128;
  const gpu::ScatterParams s = {p, p.count <= kFewRows ? p.count + 1 : max<i64>(std::sqrt(p.count / 2), 32)};
  const i64 segments = op == kScatter ? 0 : p.count / s.segment;
  const Tensor segment_sums = allocate(table, {segments, p.width}, at::kFloat);
  gpu::launch<gpu::SumSegments>(gpu::flat_blocks(segments, p.width), s, rows, dense, order, segment_sums);
  gpu::launch<gpu::ScatterRows>(gpu::flat_blocks(p.count, p.width), s, rows, dense, order, segment_sums, table);
}

// Copying first would write the named entries twice, and sums in a half type would need a sort. Returns false where a
// pass over the entries costs more than that.
bool copy_and_scatter(const Check& check, IndexOp op, const Tensor& x, const Tensor& indices, const Tensor& given_rows,
                      const Tensor& out) {
  if (!check.on_cpu() || x.numel() == 0) return false;
  const bool spares_sort = op == kScatterAdd && x.element_size() == 2 && 4 * indices.numel() >= x.size(0);
  if (x.numel() / x.size(0) < (spares_sort ? 8 : 64)) return false;
  const Tensor table = as_table(x), dense = indices.contiguous();
  const TensorOperand rows = as_rows(as_table(given_rows));
  const EmbeddingParams p = {
      dense.numel(), table.size(0), table.size(1), describe(table), rows.operand, dtype_of(dense), op};
  cpu::launch(cpu::copy_and_scatter, p, table, rows, dense, out);
  return true;
}

Tensor embedding_lookup(const Tensor& table, const Tensor& indices) {
  const Check check("embedding_lookup", "table", table);
  check.rank("table", table, 2, "[entries, width]");
  check.indices("indices", indices);
  Shape shape(indices.sym_sizes().begin(), indices.sym_sizes().end());
  shape.push_back(table.sym_size(1));
  const Tensor rows = allocate(table, shape);
  if (!check.fake()) gather(check, kLookup, table, indices, rows);
  return rows;
}

Tensor embedding_backward(const Tensor& grad, const Tensor& indices, SymInt entries) {
  const Check check("_embedding_backward", "grad", grad);
  check.has_last_dim("grad", grad);
  check.indices("indices", indices);
  check.shape("indices", indices, leading_shape(grad));
  check.that(entries.sym_ge(0), "entries", "must not be negative, got ", entries);
  const Tensor table = allocate(grad, {entries, grad.sym_size(-1)});
  if (check.fake()) return table;
  check.row_indices("indices", indices, table.size(0));
  scatter(check, kLookup, table.zero_(), indices, grad);
  return table;
}

// The shape of the rows of x that the indices name.
Shape check_rows(const Check& check, const Tensor& x, const Tensor& indices) {
  check.has_last_dim("x", x);
  check.indices("indices", indices);
  check.that(indices.dim() <= 1, "indices", "must be a vector, got shape ", indices.sym_sizes());
  Shape shape(x.sym_sizes().begin(), x.sym_sizes().end());
  shape[0] = indices.sym_numel();
  return shape;
}

Tensor gather_rows(const Tensor& x, const Tensor& indices) {
  const Check check("gather_rows", "x", x);
  const Tensor rows = allocate(x, check_rows(check, x, indices));
  if (!check.fake()) gather(check, kGather, as_table(x), indices, rows);
  return rows;
}

template <IndexOp kOp, bool kInPlace>
std::conditional_t<kInPlace, void, Tensor> scatter_rows(const Tensor& x, const Tensor& indices, const Tensor& rows) {
  constexpr const char* kNames[][2] = {{"scatter_rows", "scatter_rows_"}, {"scatter_rows_add", "scatter_rows_add_"}};
  const Check check(kNames[kOp == kScatterAdd][kInPlace], "x", x);
  const Shape shape = check_rows(check, x, indices);
  check.floating("rows", rows);
  check.shape("rows", rows, shape);
  if (kInPlace) {
    check.writable("x", x);
    check.no_overlap("x", x, "rows", rows);
    check.no_overlap("x", x, "indices", indices);
  }
  const Tensor out = kInPlace ? x : allocate(x);
  if (!check.fake()) check.row_indices("indices", indices, x.size(0));
  if (!check.fake() && (kInPlace || !copy_and_scatter(check, kOp, x, indices, rows, out))) {
    const Tensor table = as_table(kInPlace ? x : out.copy_(x));
    scatter(check, kOp, table, indices, as_table(rows));
    if (!table.is_alias_of(out)) out.copy_(table.view(out.sizes()));
  }
  if constexpr (!kInPlace) return out;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  define(m, "embedding_lookup(Tensor table, Tensor indices) -> Tensor", embedding_lookup);
  define(m, "_embedding_backward(Tensor grad, Tensor indices, SymInt entries) -> Tensor", embedding_backward);
  define(m, "gather_rows(Tensor x, Tensor indices) -> Tensor", gather_rows);
  define(m, "scatter_rows(Tensor x, Tensor indices, Tensor rows) -> Tensor", scatter_rows<kScatter, false>);
  define(m, "scatter_rows_(Tensor(a!) x, Tensor indices, Tensor rows) -> ()", scatter_rows<kScatter, true>);
  define(m, "scatter_rows_add(Tensor x, Tensor indices, Tensor rows) -> Tensor", scatter_rows<kScatterAdd, false>);
  define(m, "scatter_rows_add_(Tensor(a!) x, Tensor indices, Tensor rows) -> ()", scatter_rows<kScatterAdd, true>);
}

}  // namespace bt
