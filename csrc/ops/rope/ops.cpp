#include "core/library.h"
#include "ops/rope/rope_gpu.h"

namespace bt {
namespace {

// As [B, L, R/2].
Operand describe_table(const Tensor& table) {
  Operand operand = describe(table);
  if (table.dim() == 2) operand.stride[1] = std::exchange(operand.stride[0], 0);
  return operand;
}

Tensor rope_apply(const Tensor& x, const Tensor& cos, const Tensor& sin, bool interleaved) {
  const Check check("rope_apply", "x", x);
  check.rank("x", x, 4, "[B, L, H, D]");
  check.floating("cos", cos);
  const bool fits = (cos.dim() == 2 ||
                     (cos.dim() == 3 && holds(cos.sym_size(0).sym_eq(1) | cos.sym_size(0).sym_eq(x.sym_size(0))))) &&
                    holds(cos.sym_size(-2).sym_eq(x.sym_size(1))) &&
                    holds((2 * cos.sym_size(-1)).sym_le(x.sym_size(3)));
  check.that(fits, "cos", "must be [L, R/2] or [B, L, R/2], with R at most D, for x of shape ", x.sym_sizes(),
             ", got shape ", cos.sym_sizes());
  check.floating("sin", sin);
  check.shape("sin", sin, cos.sym_sizes());
  const Tensor y = allocate(x);
  if (check.fake() || y.numel() == 0) return y;

  const Laid heads = with_unit_step(x);
  const RopeParams p = {x.size(0),     x.size(1),   x.size(2),           x.size(3),           cos.size(-1),
                        heads.operand, describe(y), describe_table(cos), describe_table(sin), interleaved};
  if (check.on_cpu()) {
    cpu::launch(cpu::rope, p, heads, cos, sin, y);
  } else {
    gpu::launch<gpu::Rope>(gpu::flat_blocks(row_count(x), gpu::Rope::flat_width(p)), p, heads, cos, sin, y);
  }
  return y;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  define(m, "rope_apply(Tensor x, Tensor cos, Tensor sin, bool interleaved=False) -> Tensor", rope_apply);
}

}  // namespace bt
