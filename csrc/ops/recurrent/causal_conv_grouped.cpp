// ATen's convolution computes the sums, in the arithmetic type. Our depthwise kernel, with one tap of weight 1, then
// adds the bias, activates, clears the padding and rounds, in one pass.
#include <ATen/ops/cat.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/stack.h>

#include "ops/recurrent/causal_conv_call.h"

namespace bt {
namespace {

class Grouped {
 public:
  explicit Grouped(const ConvCall& call) : c(call) {
    const Tensor before = given(c.initial)
                              ? c.initial->to(compute_type)
                              : c.x.new_zeros({c.x.size(0), c.x.size(1), history}, c.x.options().dtype(compute_type));
    samples = at::cat({before, c.x.to(compute_type)}, 2);
    weight = c.weight.to(compute_type);
    if (length == 0) return;
    if (!given(c.ids)) {
      input = samples.narrow(2, history - c.reach(), c.reach() + length);
      return;
    }
    // Each tap needs a mask of its own, so its samples become channels of their own.
    ids = at::cat({c.ids->narrow(1, 0, 1).expand({-1, history}), *c.ids}, 1).unsqueeze(1);
    std::vector<Tensor> taps;
    for (i64 j = 0; j < c.weight.size(2); ++j) taps.push_back(tap_of(samples, j).masked_fill(cut_off(j), 0));
    input = at::stack(taps, 2).flatten(1, 2);
    weight = weight.flatten(1).unsqueeze(2);
  }

  ConvCall epilogue() const {
    const Tensor sums = at::convolution(input, weight, std::nullopt, {1}, {0}, {c.dilation}, false, {0}, groups);
    return {c.check, sums, sums.new_ones({sums.size(1), 1}), c.bias, std::nullopt, c.ids, c.activation, 1};
  }

  Tensor tap_of(const Tensor& t, i64 j) const { return t.narrow(2, history - c.reach() + j * c.dilation, length); }
  Tensor newest_of(const Tensor& t) const { return t.narrow(2, length, history); }

  // Where samples do not reach the tokens with these ids.
  static Tensor in_other_sequence(const Tensor& from, const Tensor& to) { return from.ne(to).logical_or(to.lt(0)); }
  Tensor cut_off(i64 j) const { return in_other_sequence(tap_of(ids, j), c.ids->unsqueeze(1)); }
  Tensor only_last_sequence(const Tensor& state) const {
    return ids.defined() ? state.masked_fill(in_other_sequence(newest_of(ids), ids.narrow(2, -1, 1)), 0) : state;
  }

  const ConvCall& c;
  const at::ScalarType compute_type = arithmetic_type(c.x);
  const i64 length = c.x.size(2), history = given(c.initial) ? c.initial->size(2) : c.reach(),
            groups = c.x.size(1) / c.weight.size(1);
  Tensor samples, ids;  // from the start of the initial state
  Tensor input, weight;
};

}  // namespace

void grouped_conv(const ConvCall& c, const Tensor& y, const Tensor& last) {
  const Grouped g(c);
  if (y.numel() > 0) depthwise_conv(g.epilogue(), y, Tensor());
  last.copy_(g.only_last_sequence(g.newest_of(g.samples)));
}

void grouped_conv_backward(const ConvCall& c, const Tensor& grad, const OptionalTensor& grad_last,
                           const ConvGradients& out) {
  const Grouped g(c);
  const Tensor total = g.samples.new_zeros(g.samples.sizes());
  if (given(grad_last)) g.newest_of(total).copy_(g.only_last_sequence(*grad_last));
  if (grad.numel() > 0) {
    // Without an activation the sums are not read, and any tensor of their shape will do.
    const ConvCall epilogue =
        c.activation != kIdentity
            ? g.epilogue()
            : ConvCall{c.check, grad, grad.new_ones({grad.size(1), 1}), c.bias, std::nullopt, c.ids, kIdentity, 1};
    const Tensor grad_pre = allocate(grad, grad.sym_sizes(), g.compute_type);
    depthwise_conv_backward(epilogue, grad, std::nullopt, {grad_pre, {}, out.bias, {}});
    const auto [grad_input, grad_weight, _] =
        at::convolution_backward(grad_pre, g.input, g.weight, std::nullopt, {1}, {0}, {c.dilation}, false, {0},
                                 g.groups, {true, out.weight.defined(), false});
    if (out.weight.defined()) out.weight.copy_(grad_weight.reshape(out.weight.sizes()));
    if (!given(c.ids)) total.add_(grad_input);
    for (i64 j = 0, taps = c.weight.size(2); given(c.ids) && j < taps; ++j) {
      g.tap_of(total, j).add_(grad_input.slice(1, j, std::nullopt, taps).masked_fill(g.cut_off(j), 0));
    }
  }
  out.x.copy_(total.narrow(2, g.history, g.length));
  if (out.initial.defined()) out.initial.copy_(total.narrow(2, 0, g.history));
}

}  // namespace bt
