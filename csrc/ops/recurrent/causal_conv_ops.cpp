#include "host/layout.h"
#include "host/library.h"
#include "ops/recurrent/causal_conv_call.h"

namespace bt {
namespace {

constexpr i64 kMaxDilation = i64(1) << 31;

// Returns how many samples before a token its filter reaches.
SymInt check_filter(const Check& check, const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                    i64 dilation) {
  check.floating("weight", weight);
  const SymInt channels = x.sym_size(1);
  bool fits = (weight.dim() == 2 || weight.dim() == 3) && holds(weight.sym_size(-1).sym_gt(0));
  if (fits && weight.dim() == 2) fits = holds(weight.sym_size(0).sym_eq(channels));
  if (fits && weight.dim() == 3) {
    const SymInt group = weight.sym_size(1);
    fits = holds(group.sym_gt(0)) && holds(group.sym_le(channels)) && holds((channels % group).sym_eq(0)) &&
           holds((weight.sym_size(0) % (channels / group)).sym_eq(0));
  }
  check.that(fits, "weight", "must be [C, W] or [out, C / groups, W], with W at least 1, for x of shape ",
             x.sym_sizes(), ", got shape ", weight.sym_sizes());
  check.floating("bias", bias, {weight.sym_size(0)});
  check.that(dilation >= 1 && dilation <= kMaxDilation, "dilation", "must be between 1 and ", kMaxDilation, ", got ",
             dilation);
  return (weight.sym_size(-1) - 1) * dilation;
}

void check_state(const Check& check, const char* name, const Tensor& state, const Tensor& x, const SymInt& reach) {
  check.floating(name, state);
  const bool fits = state.dim() == 3 && holds(state.sym_size(0).sym_eq(x.sym_size(0))) &&
                    holds(state.sym_size(1).sym_eq(x.sym_size(1))) && holds(state.sym_size(2).sym_ge(reach));
  check.that(fits, name, "must be [", x.sym_size(0), ", ", x.sym_size(1), ", at least ", reach, "], got shape ",
             state.sym_sizes());
}

// The shape of the last state.
Shape check_sequence(const ConvCall& c) {
  c.check.rank("x", c.x, 3, "[B, C, T]");
  const SymInt reach = check_filter(c.check, c.x, c.weight, c.bias, c.dilation);
  if (given(c.initial)) check_state(c.check, "initial_state", *c.initial, c.x, reach);
  if (given(c.ids)) {
    c.check.indices("seq_idx", *c.ids);
    c.check.shape("seq_idx", *c.ids, {c.x.sym_size(0), c.x.sym_size(2)});
  }
  return with_last(c.x, reach);
}

Tensor newest(const Tensor& state, i64 count) {
  return state.size(2) == count ? state : state.narrow(2, state.size(2) - count, count);
}

// A weight [C, 1, W], as torch.nn.Conv1d stores a depthwise one, becomes [C, W].
bool make_depthwise(ConvCall& c) {
  if (c.weight.dim() == 3 && c.weight.size(1) == 1 && c.weight.size(0) == c.x.size(1)) c.weight = c.weight.select(1, 0);
  return c.weight.dim() == 2;
}

Tensor allocate_result(const Tensor& x, const Tensor& weight) {
  Shape shape(x.sym_sizes().begin(), x.sym_sizes().end());
  shape[1] = weight.sym_size(0);
  return allocate_following(x, shape, x.scalar_type(), {&x});
}

std::tuple<Tensor, Tensor> causal_conv1d(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                                         std::string_view activation, i64 dilation, const OptionalTensor& initial_state,
                                         const OptionalTensor& seq_idx) {
  const Check check("causal_conv1d", "x", x);
  ConvCall call = {check,   x, weight, bias, initial_state, seq_idx, check.activation("activation", activation),
                   dilation};
  const Tensor last = allocate(x, check_sequence(call)), y = allocate_result(x, weight);
  if (check.fake()) return {y, last};
  if (given(initial_state)) call.initial = newest(*initial_state, call.reach());
  (make_depthwise(call) ? depthwise_conv : grouped_conv)(call, y, last);
  return {y, last};
}

Tensor causal_conv1d_update(const Tensor& x, const Tensor& state, const Tensor& weight, const OptionalTensor& bias,
                            std::string_view activation, i64 dilation) {
  const Check check("causal_conv1d_update", "x", x);
  check.that(x.dim() == 2 || x.dim() == 3, "x", "must be [B, C] or [B, C, T], got shape ", x.sym_sizes());
  check_state(check, "state", state, x, check_filter(check, x, weight, bias, dilation));
  const Activation kind = check.activation("activation", activation);
  check.writable("state", state);
  check.no_overlap("state", state, "x", x);
  check.no_overlap("state", state, "weight", weight);
  if (given(bias)) check.no_overlap("state", state, "bias", *bias);
  const Tensor y = allocate_result(x, weight);
  if (check.fake()) return y;
  const auto as_signal = [](const Tensor& t) { return t.dim() == 2 ? t.unsqueeze(2) : t; };
  ConvCall call = {check, as_signal(x), weight, bias, state, std::nullopt, kind, dilation};
  (make_depthwise(call) ? depthwise_conv : grouped_conv)(call, as_signal(y), state);
  return y;
}

std::tuple<Tensor, Tensor, Tensor, Tensor> causal_conv1d_backward(const Tensor& grad, const OptionalTensor& grad_state,
                                                                  const Tensor& x, const Tensor& weight,
                                                                  const OptionalTensor& bias,
                                                                  std::string_view activation, i64 dilation,
                                                                  const OptionalTensor& initial_state,
                                                                  const OptionalTensor& seq_idx, bool filter_grads) {
  const Check check("_causal_conv1d_backward", "x", x);
  ConvCall call = {check,   x, weight, bias, initial_state, seq_idx, check.activation("activation", activation),
                   dilation};
  check.floating("grad_state", grad_state, check_sequence(call));
  check.floating("grad", grad, {x.sym_size(0), weight.sym_size(0), x.sym_size(2)});
  const auto like = [](bool wanted, const OptionalTensor& t) { return wanted && given(t) ? allocate(*t) : Tensor(); };
  ConvGradients out = {allocate_following(x), like(filter_grads, weight), like(filter_grads, bias),
                       like(true, initial_state)};
  const auto or_nothing = [&](const Tensor& t) { return t.defined() ? t : empty_placeholder(x); };
  const std::tuple grads = {out.x, or_nothing(out.weight), or_nothing(out.bias), or_nothing(out.initial)};
  if (check.fake()) return grads;

  if (given(initial_state) && initial_state->size(2) > call.reach()) {
    call.initial = newest(*initial_state, call.reach());
    out.initial = newest(out.initial.zero_(), call.reach());
  }
  if (grad.numel() == 0) {
    for (const Tensor& t : {out.weight, out.bias}) {
      if (t.defined()) {
        t.zero_();
      }
    }
    out.weight = out.bias = Tensor();
  }
  (make_depthwise(call) ? depthwise_conv_backward : grouped_conv_backward)(call, grad, grad_state, out);
  return grads;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  define(m,
         "causal_conv1d(Tensor x, Tensor weight, Tensor? bias=None, str activation=\"none\", int dilation=1, "
         "Tensor? initial_state=None, Tensor? seq_idx=None) -> (Tensor, Tensor)",
         causal_conv1d);
  define(m,
         "causal_conv1d_update(Tensor x, Tensor(a!) state, Tensor weight, Tensor? bias=None, str activation=\"none\", "
         "int dilation=1) -> Tensor",
         causal_conv1d_update);
  define(
      m,
      "_causal_conv1d_backward(Tensor grad, Tensor? grad_state, Tensor x, Tensor weight, Tensor? bias, str activation, "
      "int dilation, Tensor? initial_state, Tensor? seq_idx, bool filter_grads) -> (Tensor, Tensor, Tensor, Tensor)",
      causal_conv1d_backward);
}

}  // namespace bt
