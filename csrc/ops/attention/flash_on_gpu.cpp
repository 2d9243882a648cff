// Chooses among the GPU's attention kernels, and gives them their workspaces.
#include <ATen/Context.h>

#include <algorithm>

#include "ops/attention/flash_backward_gpu.h"
#include "ops/attention/flash_call.h"
#include "ops/attention/flash_tiled_gpu.h"

namespace bt {
namespace {

// Operands of two dtypes are multiplied in float32.
DType product_type(const AttentionParams& p) { return p.q.dtype == p.k.dtype ? p.q.dtype : kF32; }

int widest(const AttentionParams& p) { return max(p.head_size, p.value_size); }

// For the kernels that read nothing but aligned chunks. The copy is small beside their work.
template <typename T>
Operand put_in_chunks(TensorOperand& t) {
  if (!gpu::is_in_chunks<T>(t.operand, t.tensor.size(-1))) t = with_unit_step(allocate(t.tensor).copy_(t.tensor));
  return t.operand;
}

template <typename T>
void put_in_chunks(AttentionCall& call) {
  call.p.q = put_in_chunks<T>(call.q);
  call.p.k = put_in_chunks<T>(call.k);
  call.p.v = put_in_chunks<T>(call.v);
}

// Fills in `summary`, for tiles of so many rows, and returns its entries. Without a mask there are none.
Tensor summarise_mask(const AttentionCall& call, int rows, gpu::MaskSummary& summary) {
  const AttentionParams& p = call.p;
  if (!gpu::has_mask(p) || p.keys == 0) return {};
  const i64 batch = p.mask.stride[0] == 0 && p.key_bounds.dtype == kAbsent && !p.packed ? 1 : p.batch;
  const i64 heads = p.mask.stride[1] == 0 ? 1 : p.kv_heads, tiles = ceil_div(p.queries * p.group, rows);
  // In whole blocks, which also lets a kernel read the entries of up to 128 keys with no check.
  const i64 per_tile = round_up(ceil_div(p.keys, gpu::kSummaryKeys), gpu::SummariseMask::kEntries);
  summary = {batch > 1 ? heads * tiles * per_tile : 0, heads > 1 ? tiles * per_tile : 0, per_tile, rows};
  const Tensor entries = allocate(call.r.q, {batch * heads * tiles * per_tile}, at::kLong);
  call.on_gpu<gpu::SummariseMask>(entries.numel() / gpu::SummariseMask::kEntries, {p, summary, heads, tiles}, entries);
  return entries;
}

// Enough blocks to fill a large GPU, but each with enough keys to be worth starting.
template <typename Kernel>
int splits_for(const AttentionParams& p) {
  constexpr i64 kWarps = 2048, kMinKeys = Kernel::kDecodes ? 128 : 256, kMaxSplits = Kernel::kDecodes ? 256 : 64;
  if (p.statistics || p.queries * p.group > kMaxRowsToSplit) return 1;
  const i64 warps = max<i64>(Kernel::blocks(p) * Kernel::kThreads / gpu::kWarp, 1),
            keys = min(p.keys, p.left + p.queries);
  return int(std::clamp<i64>(min(kWarps / warps, ceil_div(keys, kMinKeys)), 1, min<i64>(kMaxSplits, p.max_splits)));
}

template <typename Kernel>
void launch_forward(const AttentionCall& call, const Results& to) {
  gpu::AttendParams params = {};
  AttentionParams& p = params.call = call.p;
  p.splits = splits_for<Kernel>(p);
  Kernel::set_rates(params);
  const Tensor summary = summarise_mask(call, Kernel::kRowsOfBlock, params.summary);
  const Tensor out =
      p.splits > 1 ? allocate(to.out, {row_count(to.out) * p.splits * gpu::state_size(p)}, at::kFloat) : to.out;
  call.on_gpu<Kernel>(Kernel::blocks(p), params, summary, out, to.lse, to.statistics, to.remainder);
  if (p.splits > 1) call.on_gpu<gpu::MergeSplits>(gpu::MergeSplits::blocks(p), p, out, to.out, to.lse);
}

template <typename T>
void attend_in_halves(AttentionCall& call, const Results& to, bool decodes) {
  using gpu::AttendTiled;
  const int size = widest(call.p);
  if (decodes) {
    if (size <= 64) return launch_forward<AttendTiled<T, 64, 16, 32>>(call, to);
    if (size <= 128) return launch_forward<AttendTiled<T, 128, 16, 32>>(call, to);
    return launch_forward<AttendTiled<T, 256, 16, 16>>(call, to);
  }
  const bool has_room = gpu::has_room_for<AttendTiled<T, 128, 128, 32>>(to.out);
  if (has_room && size <= 128 && call.p.queries * call.p.group > 64 && gpu::is_lean(call.p)) {
    put_in_chunks<T>(call);
    if (size <= 64) return launch_forward<AttendTiled<T, 64, 128, 64>>(call, to);
    return launch_forward<AttendTiled<T, 128, 128, 32>>(call, to);
  }
  if (size <= 64) return launch_forward<AttendTiled<T, 64, 64, 32>>(call, to);
  if (size <= 128 || !gpu::has_room_for<AttendTiled<T, 256, 64, 32>>(to.out))
    return launch_forward<AttendTiled<T, 128, 64, 32>>(call, to);
  launch_forward<AttendTiled<T, 256, 64, 32>>(call, to);
}

// How many blocks of a head can have sums of their own, of this size: enough to fill a GPU, in at most 256 MB.
i64 private_sums(const AttentionParams& p, i64 elements) {
  constexpr i64 kBlocks = 256, kMaxElements = i64(1) << 26;
  return max<i64>(min(ceil_div(kBlocks, max<i64>(p.batch * p.kv_heads, 1)), kMaxElements / elements), 1);
}

template <typename Kernel>
Tensor launch_backward(const AttentionCall& call, const BackwardInputs& in, const Gradients& to,
                       const Tensor& bias_sums) {
  gpu::AttendBackwardParams params = {};
  AttentionGradientParams& g = params.base;
  AttentionParams& p = g.call = call.p;
  const Tensor& q = call.r.q;
  const Tensor summary = summarise_mask(call, Kernel::kRowsOfStep * p.group, params.summary);

  // rel_pos_attention has no argument for it, and promises the same bits on every run.
  const bool in_order = at::globalContext().deterministicAlgorithms() || call.r.on_grid();
  const i64 padded = round_up<i64>(p.head_size, gpu::kFragment), terms = call.r.on_grid() ? bias_sums.size(-1) : 0;
  i64 splits = max<i64>(ceil_div(p.keys, Kernel::kKeysOfBlock), 1);
  if (in_order) splits = min(splits, private_sums(p, row_count(q) * (padded + terms)));
  p.splits = int(splits);
  const auto sums_of = [&](i64 width) {
    Shape shape = {in_order ? splits : 1};
    shape.append(with_last(q, width));
    return allocate(q, shape, at::kFloat).zero_();
  };
  const Tensor q_sums = sums_of(padded), term_sums = terms > 0 && splits > 1 ? sums_of(terms) : Tensor();
  params.q_split_stride = in_order ? q_sums.stride(0) : 0;
  params.bias_split_stride = term_sums.defined() ? term_sums.stride(0) : 0;

  g.grad = in.grad.operand;
  g.q = call.as_operand(q_sums[0]).operand;
  g.k = call.as_operand(to.k).operand;
  g.v = call.as_operand(to.v).operand;
  g.bias = describe_scores(bias_sums);
  call.on_gpu<Kernel>(Kernel::blocks(p), params, summary, in.statistics, in.grad, in.means, q_sums, to.k, to.v,
                      term_sums.defined() ? term_sums : bias_sums);
  if (term_sums.defined()) bias_sums.copy_(term_sums.sum(0).transpose(1, 2));
  return (q_sums.size(0) > 1 ? q_sums.sum(0) : q_sums[0]).narrow(-1, 0, p.head_size);
}

}  // namespace

void attend_on_gpu(AttentionCall& call, const Results& to) {
  const AttentionParams& p = call.p;
  const bool decodes = (p.decodes && p.queries == 1) || p.queries * p.group <= gpu::kFragment;
  if (const DType type = product_type(call.p); type != kF32)
    return gpu::with_half_type(type, [&]<typename T>(T) { attend_in_halves<T>(call, to, decodes); });
  if (!decodes) return launch_forward<gpu::AttendTiled<float, 64, 64, 32>>(call, to);
  if (widest(call.p) <= 64) return launch_forward<gpu::AttendTiled<float, 64, 16, 32>>(call, to);
  launch_forward<gpu::AttendTiled<float, 128, 16, 16>>(call, to);
}

Tensor attend_backward_on_gpu(AttentionCall& call, BackwardInputs in, const Gradients& to, const Tensor& bias_sums) {
  using gpu::AttendBackward;
  const AttentionParams& p = call.p;
  if (product_type(p) == kF32) return launch_backward<AttendBackward<float, 64, 32, 16>>(call, in, to, bias_sums);
  Tensor grad_q;
  gpu::with_half_type(p.q.dtype, [&]<typename T>(T) {
    using Large = AttendBackward<T, 128, 128, 32>;
    if (widest(p) <= 64) {
      grad_q = launch_backward<AttendBackward<T, 64, 64, 32>>(call, in, to, bias_sums);
    } else if (gpu::has_room_for<Large>(to.q) && (p.head_size | p.value_size) % gpu::kPack == 0) {
      put_in_chunks<T>(call);
      put_in_chunks<T>(in.grad);
      grad_q = launch_backward<Large>(call, in, to, bias_sums);
    } else {
      grad_q = launch_backward<AttendBackward<T, 128, 32, 16>>(call, in, to, bias_sums);
    }
  });
  return grad_q;
}

}  // namespace bt
