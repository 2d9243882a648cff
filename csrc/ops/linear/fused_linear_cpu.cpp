// Each thread takes a range of the result's columns through every stage, so no thread waits for another.
#include "ops/linear/fused_linear.h"

#include "cpu/rms_row.h"
#include "cpu/threads.h"
#include "ops/linear/linear.h"
#include "ops/quant/quant.h"

namespace bt::cpu::BT_ISA {
namespace {

// Rows of the weights, as if they were stacked.
void multiply_stacked(const FusedLinearParams& p, RowProduct job) {
  for (const WeightView* weight = p.weights; job.count > 0; ++weight) {
    RowProduct part = job;
    part.count = std::clamp<i64>(weight->packed.rows - job.first, 0, job.count);
    if (part.count > 0) multiply_rows(*weight, part);
    job.first = max<i64>(job.first - weight->packed.rows, 0);
    job.count -= part.count;
    job.y += part.count;
  }
}

}  // namespace

void multiply_rows(const WeightView& w, const RowProduct& job) {
  const Operand x = {{job.x_pitch}, 1, job.x_dtype, 0}, y = {{job.y_pitch}, 1, kF32, 0};
  const auto from_first = [&](const void* vector, const Operand& t) {
    return vector ? advance(vector, t.dtype, job.first * t.step) : nullptr;
  };
  const void *scales = from_first(w.scales, w.scales_operand), *bias = from_first(w.bias, w.bias_operand);
  if (w.floats.dtype != kAbsent) {
    const LinearParams p = {job.m, job.count, w.packed.columns, x, w.floats, w.bias_operand, y, {}, kIdentity};
    return linear(p, job.x, advance(w.data, w.floats.dtype, offset(w.floats, job.first)), bias, job.y, nullptr);
  }
  PackedLinearParams p = {job.m, w.packed, x, w.scales_operand, w.bias_operand, y};
  p.weight.rows = job.count;
  const auto kernel = !job.int8_activations ? packed_linear : w.packed.type == kInt8 ? int8_linear : integer_linear;
  kernel(p, job.x, static_cast<const u8*>(w.data) + job.first * w.packed.stride, scales, bias, job.y);
}

void fused_linear(const FusedLinearParams& p, const void* x, const void* norm_weight, const void* residual, void* y) {
  constexpr i64 kShare = 2 * kLanes<float>;
  const i64 x_pitch = round_up(p.depth, kLanes<float>), halves = p.gated ? 2 : 1;
  parallel_for(ceil_div(p.outputs, kShare), halves * kShare * p.depth / 2, [&](i64 begin, i64 end) {
    const i64 first = begin * kShare, count = min(end * kShare, p.outputs) - first, pitch = (end - begin) * kShare;
    const Scratch<float> rows(p.rows * x_pitch), sums(halves * p.rows * pitch), staging(max(x_pitch, pitch));
    read_block<float>(matrix(x, p.x), p.rows, p.depth, rows, x_pitch);
    if (norm_weight) {
      const float* gain = gains(norm_weight, p.norm_weight, p.weight_offset.value, p.depth, staging.get());
      for (i64 row = 0; row < p.rows; ++row) normalise_in_place(rows + row * x_pitch, gain, p.depth, p.eps.value);
    }

    for (i64 half = 0; half < halves; ++half) {
      float* to = sums + half * p.rows * pitch;
      multiply_stacked(p,
                       {rows, kF32, p.rows, x_pitch, half * p.outputs + first, count, to, pitch, p.int8_activations});
    }

    for (i64 row = 0; row < p.rows; ++row) {
      float* z = sums + row * pitch;
      const float* factors = p.gated ? z + p.rows * pitch : nullptr;
      const float* addends = nullptr;
      if (residual) {
        const Block from = matrix(residual, p.residual).at(row, first);
        addends = read_row(from.data, from.dtype, from.step, count, staging.get());
      }
      for_lanes<float>(count, [=, kind = p.activation](i64 i, auto n) BT_INLINE {
        Vec<float> v = math::activate(kind, load(z + i, n));
        if (factors) v = v * load(factors + i, n);
        store(z + i, addends ? v + load(addends + i, n) : v, n);
      });
      write_row(z, count, advance(y, p.y.dtype, offset(p.y, row) + first), p.y.dtype);
    }
  });
}

}  // namespace bt::cpu::BT_ISA
