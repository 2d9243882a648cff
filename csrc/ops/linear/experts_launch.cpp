#include "ops/linear/experts_launch.h"

#include "ops/linear/experts_cpu.h"
#include "ops/linear/experts_gpu.h"

namespace bt {
namespace {

struct DescribedRows {
  DescribedRows(const Check& check, const Tensor& t) {
    const bool by_token = t.size(1) > 0 && t.stride(1) == 0;
    described = as_rows(by_token ? t.select(1, 0) : t, /*any_step=*/check.on_cpu());
    rows = {described.operand, t.size(2), by_token};
  }

  TensorOperand described;
  PairRows rows;
};

Pairs describe_pairs(const Check& check, const Tensor& experts, i64 count) {
  const auto bad = check.first_out_of_range(experts, 0, count);
  TORCH_CHECK(!bad, "brotensor::moe_experts: experts must be from 0 to ", count, ", which means none, got ", *bad);
  check.that(experts.numel() < INT32_MAX / 4, "experts", "must have under 2^29 elements, got shape ",
             experts.sym_sizes());
  return {experts.numel(), experts.size(1), count, dtype_of(experts)};
}

Tensor sorted_table(const Pairs& pairs, const Tensor& experts) {
  const Tensor table = allocate(experts, {2 * pairs.count + pairs.experts + 2}, at::kInt);
  gpu::launch<gpu::SortPairs>(pairs.experts + 1, pairs, experts, table);
  return table;
}

// Calls body(T{}, side), with the large tile if experts have the rows and the columns to fill it.
template <bool kMayBeLarge>
void with_tile(DType dtype, i64 rows, i64 columns, const Tensor& on, const auto& body) {
  if constexpr (kMayBeLarge) {
    if (dtype != kF32 && min(rows, columns) > gpu::kSmallGemm &&
        gpu::has_room_for(sizeof(gpu::Gemm<bf16, gpu::kLargeGemm>::Shared), on))
      return gpu::with_half_type(dtype, [&](auto t) { body(t, std::integral_constant<int, gpu::kLargeGemm>{}); });
  }
  gpu::with_storage_type(dtype, [&](auto t) { body(t, std::integral_constant<int, gpu::kSmallGemm>{}); });
}

void launch_for_few_tokens(const gpu::GroupedParams& p, bool is_packed, const auto&... tensors) {
  const i64 blocks = p.pairs.count * ceil_div(p.width, gpu::kPack);
  if (!is_packed) return gpu::launch<gpu::GroupedFewRows<gpu::kFloatWeight>>(blocks, p, tensors...);
#define BT_CASE(name) \
  case k##name: return gpu::launch<gpu::GroupedFewRows<k##name>>(blocks, p, tensors...);
  switch (p.packed.weight.type) {
    BT_TUNED_TYPES(BT_CASE)
    default: return gpu::launch<gpu::GroupedFewRows<kInt8>>(blocks, p, tensors...);
  }
#undef BT_CASE
}

void multiply_on_gpu(const GroupedLinearParams& given, const Tensor& experts, const TensorOperand& x,
                     const AnyWeight& weight, const Tensor& y) {
  const WeightView& w = given.first;
  const Operand result = as_rows(y).operand;
  gpu::GroupedParams p = {given.pairs, given.x, given.strides, y.size(2), {}, {}};
  p.floats = {p.pairs.count, p.width, p.x.width, x.operand, w.floats, w.bias_operand, result, {}, kIdentity};
  p.packed = {p.pairs.count, w.packed, x.operand, w.scales_operand, w.bias_operand, result};

  const bool is_tuned_or_int8 = is_tuned(w.packed.type) || w.packed.type == kInt8;
  const bool in_columns = !weight.is_packed() && w.floats.step != 1 && w.floats.stride[0] == 1;
  const bool has_few_tokens = experts.size(0) <= gpu::kGemvMostRows;
  if (has_few_tokens && !given.transposed && (weight.is_packed() ? is_tuned_or_int8 : !in_columns))
    return launch_for_few_tokens(p, weight.is_packed(), experts, x, weight.tensor(), weight.scales(), weight.bias(), y);

  if (in_columns) {
    p.floats.weight = {
        {w.floats.step}, 1, w.floats.dtype, misalignment(weight.tensor()) == 0 && p.strides.weight % 16 == 0};
  }
  const Tensor table = sorted_table(p.pairs, experts);
  const auto launch = [&]<typename Kind, typename T, int kSide>(Kind, T, std::integral_constant<int, kSide>) {
    gpu::launch<gpu::GroupedTiled<T, kSide, Kind>>(gpu::tile_slots(p.pairs, kSide) * ceil_div(p.width, kSide), p, table,
                                                   x, weight.tensor(), weight.scales(), weight.bias(), y);
  };
  const i64 load = p.pairs.count / max<i64>(p.pairs.experts, 1);
  const DType dtype = x.operand.dtype;
  if (given.transposed)
    return with_tile<false>(dtype, load, p.width, y,
                            [&](auto t, auto side) { launch(gpu::TransposedExperts{}, t, side); });
  with_tile<true>(dtype, weight.is_packed() && !is_tuned_or_int8 ? 0 : load, p.width, y, [&](auto t, auto side) {
    if (in_columns) return launch(gpu::ExpertColumns{}, t, side);
    if (!weight.is_packed()) return launch(gpu::ExpertRows{}, t, side);
    launch(std::conditional_t<side.value == gpu::kLargeGemm, gpu::TunedExperts, gpu::AnyExperts>{}, t, side);
  });
}

}  // namespace

void grouped_linear_into(const Check& check, const Tensor& x, const Tensor& experts, AnyWeight& weight, bool transposed,
                         bool int8_activations, const Tensor& y) {
  const Tensor numbers = experts.contiguous();
  const Pairs pairs = describe_pairs(check, numbers, weight.tensor().size(0));
  if (y.numel() == 0) return;
  const DescribedRows rows(check, x);
  const WeightView first = weight.view(check);
  const auto bytes = [](const OptionalTensor& t) { return given(t) ? t->stride(0) * t->element_size() : 0; };
  const ExpertStrides strides = {bytes(weight.tensor()), bytes(weight.scales()), bytes(weight.bias())};
  const GroupedLinearParams p = {pairs, rows.rows, first, strides, transposed, int8_activations};
  if (check.on_cpu()) return cpu::launch(cpu::grouped_linear, p, numbers, rows.described, y);
  multiply_on_gpu(p, numbers, rows.described, weight, y);
}

void grouped_outer_into(const Check& check, const Tensor& a, const Tensor& b, const Tensor& experts, const Tensor& y) {
  const Tensor numbers = experts.contiguous();
  const Pairs pairs = describe_pairs(check, numbers, y.size(0));
  if (y.numel() == 0) return;
  const DescribedRows left(check, a), right(check, b);
  const GroupedOuterParams p = {pairs, left.rows, right.rows, dtype_of(y)};
  if (check.on_cpu()) return cpu::launch(cpu::grouped_outer, p, numbers, left.described, right.described, y);
  const Tensor table = sorted_table(pairs, numbers);
  with_tile<true>(dtype_of(a), y.size(1), y.size(2), y, [&]<typename T>(T, auto side) {
    const i64 blocks = y.size(0) * ceil_div(y.size(1), side.value) * ceil_div(y.size(2), side.value);
    gpu::launch<gpu::GroupedOuter<T, side.value>>(blocks, p, table, left.described, right.described, y);
  });
}

}  // namespace bt
