#include "host/library.h"
#include "ops/attention/maps_gpu.h"

namespace bt {
namespace {

std::tuple<Tensor, Tensor> attention_token_moments(const Tensor& map, int64_t grid_h, int64_t grid_w) {
  const Check check("attention_token_moments", "attention_map", map);
  check.rank("attention_map", map, 3, "[B, Lq, Lk]");
  for (const auto& [name, size] : {std::pair{"grid_h", grid_h}, std::pair{"grid_w", grid_w}})
    check.that(size >= 0 && size <= 1 << 24, name, "must be from 0 to 2^24, got ", size);
  check.that(map.sym_size(1).sym_eq(grid_h * grid_w), "attention_map", "must have grid_h * grid_w queries, which is ",
             grid_h, " * ", grid_w, ", got ", map.sym_size(1));
  const Tensor mass = allocate(map, {map.sym_size(0), map.sym_size(2)});
  const Tensor centroid = allocate(map, {map.sym_size(0), map.sym_size(2), 2});
  if (check.fake() || mass.numel() == 0) return {mass, centroid};

  const TensorOperand described = with_unit_step(map);
  const MomentsParams p = {map.size(0), map.size(2), grid_h, grid_w, described.operand};
  if (check.on_cpu()) {
    cpu::launch(cpu::token_moments, p, described, mass, centroid);
  } else {
    gpu::launch<gpu::TokenMoments>(p.batch * ceil_div(p.keys, gpu::kPack), p, described, mass, centroid);
  }
  return {mass, centroid};
}

Tensor build_slot_mask(const Tensor& x, int64_t offset, int64_t count, int64_t stride) {
  const Check check("build_slot_mask", "x", x);
  check.that(count >= 0, "count", "must not be negative, got ", count);
  if (count > 0) {
    const auto inside = [&](i64 index) { return index >= 0 && holds(x.sym_numel().sym_gt(index)); };
    check.that(inside(offset), "offset", "must name one of x's ", x.sym_numel(), " elements, got ", offset);
    i64 last;
    const bool overflows =
        __builtin_mul_overflow(count - 1, stride, &last) || __builtin_add_overflow(last, offset, &last);
    check.that(!overflows && inside(last), "count", "must stay within x's ", x.sym_numel(), " elements, got ", count,
               " from ", offset, " with a stride of ", stride);
  }
  const Tensor mask = allocate(x, {count}, at::kBool);
  if (check.fake() || count == 0) return mask;

  const Tensor flat = x.is_contiguous() ? x : x.reshape(-1);
  const i64 step = x.is_contiguous() ? 1 : flat.stride(0);
  const SlotMaskParams p = {count, offset * step, count > 1 ? stride * step : 0, dtype_of(x)};
  if (check.on_cpu()) {
    cpu::launch(cpu::slot_mask, p, flat, mask);
  } else {
    gpu::launch<gpu::SlotMask>(ceil_div(count, gpu::SlotMask::kThreads), p, flat, mask);
  }
  return mask;
}

Tensor build_causal_mask_row(const Tensor& position, SymInt length) {
  const Check check("build_causal_mask_row", "position", position, Check::NoActivations{});
  check.indices("position", position);
  check.that(position.dim() == 0 || holds(position.sym_size(-1).sym_eq(1)), "position",
             "must be [] or [..., 1], got shape ", position.sym_sizes());
  check.that(length.sym_ge(0), "length", "must not be negative, got ", length);
  const Tensor mask = allocate(position, position.dim() > 0 ? with_last(position, length) : Shape{length}, at::kBool);
  if (check.fake() || mask.numel() == 0) return mask;

  const PerSequenceTensor positions(position.dim() > 1 ? position.reshape(-1) : position);
  const CausalRowParams p = {position.numel(), mask.size(-1), positions.counts};
  if (check.on_cpu()) {
    cpu::launch(cpu::causal_rows, p, positions, mask);
  } else {
    gpu::launch<gpu::CausalRows>(ceil_div(mask.numel(), gpu::CausalRows::kThreads), p, positions, mask);
  }
  return mask;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  define(m, "attention_token_moments(Tensor attention_map, int grid_h, int grid_w) -> (Tensor, Tensor)",
         attention_token_moments);
  define(m, "build_slot_mask(Tensor x, int offset, int count, int stride) -> Tensor", build_slot_mask);
  define(m, "build_causal_mask_row(Tensor position, SymInt length) -> Tensor", build_causal_mask_row);
}

}  // namespace bt
