#include "host/reduction.h"
#include "ops/recurrent/causal_conv_call.h"
#include "ops/recurrent/causal_conv_gpu.h"

namespace bt {
namespace {

// `vectorizable` speaks of the dimension that packs run along.
Operand describe_signal(const OptionalTensor& t, bool channels_last) {
  Operand operand = describe(t);
  if (given(t) && channels_last) operand.vectorizable = operand.stride[1] == 1 && misalignment(*t) == 0;
  return operand;
}

bool lies_channels_last(const Tensor& output) { return output.size(1) > 1 && output.stride(1) == 1; }

ConvParams params(const ConvCall& c, const Tensor& y, const OptionalTensor& last, bool channels_last) {
  return {.batch = c.x.size(0),
          .channels = c.x.size(1),
          .length = c.x.size(2),
          .taps = c.weight.size(1),
          .dilation = c.dilation,
          .history = given(c.initial) ? c.initial->size(2) : c.reach(),
          .x = describe_signal(c.x, channels_last),
          .y = describe_signal(y, channels_last),
          .weight = describe(c.weight),
          .bias = describe(c.bias),
          .initial = describe_signal(c.initial, channels_last),
          .last = describe_signal(last, channels_last),
          .ids = describe(c.ids),
          .activation = c.activation,
          .in_place = given(c.initial) && given(last) && c.initial->is_same(*last),
          .channels_last = channels_last};
}

template <typename Body>
void with_layout(const ConvParams& p, Body&& body) {
  if (p.channels_last) {
    body(gpu::AlongChannels{});
  } else {
    body(gpu::AlongTime{});
  }
}

void launch_filter(const ConvCall& c, const ConvParams& p, const OptionalTensor& grad, const Tensor& y) {
  with_layout(p, [&]<typename Layout>(Layout) {
    gpu::launch<gpu::CausalConv<Layout>>(Layout::blocks(p, ceil_div(p.length, Layout::kChunkLength)),
                                         {p, describe_signal(grad, p.channels_last)}, c.x, c.weight, c.bias, c.initial,
                                         c.ids, grad, y);
  });
}

}  // namespace

void depthwise_conv(const ConvCall& c, const Tensor& y, const Tensor& last) {
  if (!present(y) && !present(last)) return;
  ConvParams p = params(c, y, last, lies_channels_last(y));
  if (c.check.on_cpu()) return cpu::launch(cpu::causal_conv, p, c.x, c.weight, c.bias, c.initial, c.ids, y, last);
  if (p.length > gpu::kConvStepMostTokens) {
    launch_filter(c, p, std::nullopt, y);
    if (!present(last)) return;
    p.y = {};
  }
  gpu::launch<gpu::CausalConvStep>(gpu::CausalConvStep::blocks(p), p, c.x, c.weight, c.bias, c.initial, c.ids, y, last);
}

void depthwise_conv_backward(const ConvCall& c, const Tensor& grad, const OptionalTensor& grad_last,
                             const ConvGradients& out) {
  const bool channels_last = lies_channels_last(out.x), on_cpu = c.check.on_cpu();
  ConvBackwardParams p = {};
  p.base = params(c, grad, grad_last, channels_last);
  p.grad_x = describe_signal(out.x, channels_last);
  p.grad_initial = describe_signal(out.initial, channels_last);
  const ConvParams& in = p.base;
  // On a GPU a pack lies wholly before time 0 or after it.
  if (given(c.initial)) p.first = -round_up(c.reach(), on_cpu ? 1 : gpu::kPack);
  p.chunk = on_cpu ? chunk_tokens(in) : channels_last ? gpu::AlongChannels::kChunkLength : gpu::AlongTime::kChunkLength;
  p.chunks = ceil_div(in.length - p.first, p.chunk);
  const i64 weights = in.channels * in.taps;
  const bool summed = out.weight.defined() || out.bias.defined();
  const Tensor partials =
      summed ? allocate(c.x, {in.batch * p.chunks, weights + in.channels}, arithmetic_type(c.x)) : Tensor();
  p.partials = describe(OptionalTensor(partials));

  if (on_cpu) {
    cpu::launch(cpu::causal_conv_backward, p, c.x, c.weight, c.bias, c.initial, c.ids, grad, grad_last, out.x,
                out.initial, partials);
  } else {
    Tensor grad_pre = grad;
    if (c.activation != kIdentity) {
      grad_pre = out.x.new_empty_strided(out.x.sizes(), out.x.strides(), out.x.options().dtype(at::kFloat));
      p.base.y = describe_signal(grad_pre, channels_last);
      launch_filter(c, in, grad, grad_pre);
    }
    with_layout(in, [&]<typename Layout>(Layout) {
      gpu::launch<gpu::CausalConvBackward<Layout>>(Layout::blocks(in, p.chunks), p, c.x, c.weight, c.initial, c.ids,
                                                   grad_pre, grad_last, out.x, out.initial, partials);
    });
  }
  if (out.weight.defined()) sum_chunks(c.check, partials.narrow(1, 0, weights), out.weight.view(weights));
  if (out.bias.defined()) sum_chunks(c.check, partials.narrow(1, weights, in.channels), out.bias);
}

}  // namespace bt
