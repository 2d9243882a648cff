#include "ops/recurrent/scan_launch.h"

#include "cpu/threads.h"
#include "host/reduction.h"
#include "ops/recurrent/scan_gpu.h"

namespace bt {
namespace {

static_assert(kMaxScanSizeOnGpu == gpu::kScanMostSize);

// With a step of 0 where the last dimension broadcasts.
Operand broadcasting(const OptionalTensor& t) {
  Operand operand = describe(t);
  if (given(t) && t->size(-1) == 1) operand.step = operand.vectorizable = 0;
  return operand;
}

ScanParams scan_params(const ScanCall& call, const Tensor& y, const OptionalTensor& state) {
  const bool packed = given(call.offsets);
  return {.sequences = packed ? call.offsets->size(0) - 1 : call.x.size(0),
          .length = call.x.size(1),
          .heads = call.x.size(2),
          .channels = call.x.size(3),
          .groups = call.b.size(2),
          .size = call.b.size(3),
          .x = describe(call.x),
          .dt = broadcasting(call.dt),
          .y = describe(y),
          .rates = describe(call.rates),
          .b = describe(call.b),
          .c = describe(call.c),
          .skip = broadcasting(call.skip),
          .initial = describe(call.initial),
          .state = describe(state),
          .numbers = describe(call.numbers),
          .offsets = packed ? PerSequenceTensor(*call.offsets).counts : PerSequence{},
          .scale = real(call.scale),
          .kind = call.kind};
}

template <template <ScanKind> typename Kernel>
void launch_scan(const Check& check, const auto& on_cpu, i64 blocks, const auto& p, const ScanCall& c,
                 const auto&... more) {
  const auto with_inputs = [&](const auto& launch) {
    launch(p, c.x, c.dt, c.rates, c.b, c.c, c.skip, c.initial, c.numbers, c.offsets);
  };
  if (check.on_cpu()) {
    const cpu::FlushSubnormals flush;
    return with_inputs(on_cpu);
  }
  with_inputs([&](const auto&... inputs) {
    if (c.kind == kPerHead) gpu::launch<Kernel<kPerHead>>(blocks, inputs..., more...);
    if (c.kind == kPerState) gpu::launch<Kernel<kPerState>>(blocks, inputs..., more...);
    if (c.kind == kDelta) gpu::launch<Kernel<kDelta>>(blocks, inputs..., more...);
  });
}

// The channels whose gradients one task adds up. It depends on the shapes alone. A GPU takes enough to bound its
// memory.
i64 channels_in_a_block(const Check& check, const ScanParams& p) {
  constexpr i64 kOnCpu = 64, kBlocksOnGpu = 512;
  if (check.on_cpu()) return kOnCpu;
  const i64 blocks = ceil_div(kBlocksOnGpu, max<i64>(p.sequences * p.heads, 1));
  return round_up(max<i64>(ceil_div(p.channels, blocks), 1), gpu::scan_channels(p.size));
}

// Over one dimension, which goes.
Tensor summed(const Check& check, const Tensor& t, i64 dim) {
  if (t.size(dim) == 1) return t.select(dim, 0).contiguous();
  const Tensor moved = t.movedim(dim, -1), out = allocate(t, leading_shape(moved));
  sum_last_dim(check, moved, out, /*across=*/dim != t.dim() - 1);
  return out;
}

}  // namespace

void run_scan(const Check& check, const ScanCall& call, const Tensor& y, const Tensor& state) {
  const ScanParams p = scan_params(call, y, state);
  if (p.sequences * p.heads * p.channels == 0) return;
  const bool is_step =
      p.length == 1 && p.kind != kDelta && given(call.initial) && state.defined() && !given(call.offsets);
  const auto on_cpu = [&](const auto&... inputs) {
    cpu::launch(is_step ? cpu::scan_step : cpu::scan, inputs..., y, state);
  };
  launch_scan<gpu::ScanForward>(check, on_cpu, gpu::scan_blocks(p), p, call, y, state);
}

ScanCallGradients run_scan_backward(const Check& check, const ScanCall& call, const Tensor& grad,
                                    const OptionalTensor& grad_state) {
  const ScanParams in = scan_params(call, grad, grad_state);
  const i64 block = channels_in_a_block(check, in), batch = call.x.size(0);
  const ScanBackwardParams p = {in, block, ceil_div(in.channels, block)};
  const auto buffer = [&](c10::SymIntArrayRef shape) { return allocate(call.x, shape, arithmetic_type(call.x)); };
  const Shape state_shape = {in.sequences, in.heads, in.channels, in.size};
  const Tensor x = buffer(call.x.sym_sizes()), dt = buffer(call.x.sym_sizes());
  if (given(call.offsets)) {  // some tokens may be in no sequence
    x.zero_();
    dt.zero_();
  }
  const Tensor rates = call.kind == kDelta
                           ? Tensor()
                           : buffer({in.sequences, in.heads, in.channels, call.kind == kPerState ? in.size : 1});
  const Tensor initial = given(call.initial) ? buffer(state_shape) : Tensor();
  const Tensor partials = buffer({batch * in.length, in.heads, p.blocks, partial_count(call.kind), in.size});
  if (!check.on_cpu() || call.kind != kPerHead) partials.zero_();

  if (const i64 tasks = in.sequences * in.heads * p.blocks) {
    const Tensor checkpoints =
        check.on_cpu()
            ? Tensor()
            : buffer({in.heads * p.blocks * gpu::scan_checkpoint_chunks(in), gpu::kScanThreads * gpu::kPack});
    const auto on_cpu = [&](const auto&... inputs) {
      cpu::launch(call.kind == kPerHead ? cpu::ssd_backward : cpu::scan_backward, inputs..., grad, grad_state, x, dt,
                  rates, initial, partials);
    };
    launch_scan<gpu::ScanBackward>(check, on_cpu, tasks, p, call, grad, grad_state, x, dt, rates, initial, partials,
                                   checkpoints);
  }

  // `groups` sets of heads each share a vector.
  const auto part = [&](i64 index, i64 groups) {
    const Tensor shares =
        partials.select(3, index).view({batch * in.length, groups, in.heads / groups * p.blocks, in.size});
    return summed(check, shares, 2).view({batch, in.length, groups, in.size});
  };
  ScanCallGradients out = {x,
                           call.kind == kPerState ? dt : summed(check, dt, 3).unsqueeze(3),
                           {},
                           part(0, in.groups),
                           part(1, in.groups),
                           initial};
  if (call.kind == kDelta) out.rates = in.heads > 0 ? part(2, in.heads) : buffer(call.rates.sym_sizes());
  if (call.kind == kPerState) out.rates = summed(check, rates, 0);
  if (call.kind == kPerHead) out.rates = summed(check, summed(check, rates, 0), 1).unsqueeze(1);
  return out;
}

}  // namespace bt
