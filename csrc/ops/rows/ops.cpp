#include "core/library.h"
#include "ops/rows/embedding_gpu.h"

namespace bt {
namespace {

Tensor embedding_lookup(const Tensor& table, const Tensor& indices) {
  const Check check("embedding_lookup", "table", table);
  check.rank("table", table, 2, "[entries, width]");
  check.indices("indices", indices);
  Shape shape(indices.sym_sizes().begin(), indices.sym_sizes().end());
  shape.push_back(table.sym_size(1));
  const Tensor rows = allocate(table, shape);
  if (check.fake()) return rows;

  const Tensor dense = indices.contiguous();
  check.names_rows("indices", dense, table.size(0));
  if (rows.numel() == 0) return rows;
  const EmbeddingParams p = {dense.numel(),   table.size(0),         table.size(1),
                             describe(table), as_rows(rows).operand, dtype_of(dense)};
  if (check.on_cpu()) {
    cpu::launch(cpu::embedding, p, table, dense, rows);
  } else {
    gpu::launch<gpu::Embedding>(gpu::flat_blocks(p.count, p.width), p, table, dense, rows);
  }
  return rows;
}

Tensor embedding_backward(const Tensor& grad, const Tensor& indices, SymInt entries) {
  const Check check("_embedding_backward", "grad", grad);
  check.has_rows("grad", grad);
  check.indices("indices", indices);
  check.shape("indices", indices, leading_shape(grad));
  check.that(entries.sym_ge(0), "entries", "must not be negative, got ", entries);
  const Tensor table = allocate(grad, {entries, grad.sym_size(-1)});
  if (check.fake()) return table;

  check.names_rows("indices", indices, table.size(0));
  table.zero_();
  if (grad.numel() == 0) return table;
  const auto [sorted, order] = indices.contiguous().view(-1).sort(/*stable=*/true, 0, false);
  const Laid rows = as_rows(grad);
  const EmbeddingParams p = {indices.numel(), table.size(0), table.size(1),
                             describe(table), rows.operand,  dtype_of(sorted)};
  if (check.on_cpu()) {
    cpu::launch(cpu::embedding_backward, p, rows, sorted, order, table);
  } else {
    gpu::launch<gpu::EmbeddingBackward>(gpu::flat_blocks(p.count, p.width), p, rows, sorted, order, table);
  }
  return table;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  define(m, "embedding_lookup(Tensor table, Tensor indices) -> Tensor", embedding_lookup);
  define(m, "_embedding_backward(Tensor grad, Tensor indices, SymInt entries) -> Tensor", embedding_backward);
}

}  // namespace bt
