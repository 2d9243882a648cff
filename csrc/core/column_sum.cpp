#include "core/column_sum.h"

#include <algorithm>

#include "gpu/column_sum_gpu.h"

namespace bt {

i64 chunks_for(const Check& check, i64 rows, i64 width) {
  const i64 most = check.on_cpu() ? 64 : ceil_div<i64>(1024, ceil_div(greater<i64>(width, 1), gpu::kStrip));
  return std::clamp<i64>(rows / (check.on_cpu() ? 16 : 32), 1, most);
}

void sum_chunks(const Check& check, const Tensor& partials, const Tensor& out) {
  const ColumnSumParams p = {partials.size(0), partials.size(1), describe(partials), describe(out)};
  if (check.on_cpu()) return cpu::launch(cpu::column_sum, p, partials, out);
  gpu::launch<gpu::ColumnSum>(ceil_div(p.width, gpu::kStrip), p, partials, out);
}

}  // namespace bt
