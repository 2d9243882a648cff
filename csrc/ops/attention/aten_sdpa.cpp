// Calls the kernels behind SDPA that take [B, H, L, D] and an additive mask: cuDNN's, the memory-efficient one, and the
// CPU's.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention_backward.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention_backward.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>
#include <ATen/ops/constant_pad_nd.h>

#include <limits>

#include "ops/attention/aten.h"

namespace bt::aten_attention {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

Tensor by_head(const Tensor& t) { return t.transpose(1, 2); }

// A mask or a bias with four dimensions, of which those that only repeat have a size of 1.
Tensor compact(const OptionalTensor& scores) {
  if (!given(scores)) return {};
  Tensor t = *scores;
  while (t.dim() < 4) t = t.unsqueeze(0);
  for (i64 d = 0; d < 3; ++d) t = t.stride(d) == 0 ? t.narrow(d, 0, 1) : t;
  return t;
}

// Whether the causal limit and the window go into the additive mask. `is_causal` alone keeps a mask of keys small, but
// it leaves the bias's gradient unwritten in the tiles that it skips.
bool writes_band(const Request& r, const AttentionParams& p, bool bias_grad) {
  const auto differs_by_query = [](const OptionalTensor& t) { return given(t) && compact(t).size(2) > 1; };
  return has_band(p) || (is_causal(p) && (bias_grad || differs_by_query(r.mask) || differs_by_query(r.bias)));
}

// [1, 1, Lq, Lk]: the keys within each query's window.
Tensor band(const Request& r, const AttentionParams& p) {
  const Tensor within = r.q.new_ones({1, 1, p.queries, p.keys}, at::kBool);
  const i64 first_position = p.keys - p.queries;
  if (p.left != kNoLimit) within.triu_(first_position - p.left);
  if (p.right != kNoLimit) within.tril_(first_position + p.right);
  return within;
}

// A call in SDPA's terms.
struct SdpaCall {
  SdpaCall(AtenKernel kernel, const Request& r, const AttentionParams& p, bool bias_grad);

  // [B or 1, H or 1, Lq or 1, 1]: the rows that see no key.
  Tensor rows_that_see_no_key() const {
    const bool causal_over_key_mask = causal && additive.size(2) == 1;
    return (causal_over_key_mask ? std::get<0>(additive.cummax(3)).transpose(2, 3) : additive.amax(3, true)).le(hidden);
  }

  Tensor q, k, v, additive;
  bool causal;
  double hidden;  // what the additive mask has for a hidden key
};

SdpaCall::SdpaCall(AtenKernel kernel, const Request& r, const AttentionParams& p, bool bias_grad)
    : q(aligned(r.q)),
      k(r.k),
      v(r.v),
      causal(is_causal(p) && !bias_grad),
      // As SDPA does: some releases of cuDNN turn a tile of -inf into NaN.
      hidden(kernel == AtenKernel::cudnn && !given(r.bias) ? -65504 : -kInfinity) {
  Tensor visible = compact(r.mask);
  if (writes_band(r, p, bias_grad)) visible = visible.defined() ? visible.logical_and(band(r, p)) : band(r, p);

  // The kernels multiply hidden values by 0, and a key that no query sees may hold NaN.
  if (given(r.mask) || p.keys - p.queries > p.left) {
    Tensor seen = visible.any(2);
    if (seen.size(1) > 1) seen = seen.unflatten(1, {p.kv_heads, p.group}).any(2);
    const Tensor unseen = by_head(seen).unsqueeze(3).logical_not();
    k = k.masked_fill(unseen, 0);
    v = v.masked_fill(unseen, 0);
  }
  for (Tensor* t : {&k, &v}) {
    if (kernel == AtenKernel::efficient && p.group > 1)
      *t = t->unsqueeze(3).expand({-1, -1, -1, p.group, -1}).flatten(2, 3);
    *t = by_head(aligned(*t));
  }
  q = by_head(q);

  const std::optional<at::DimVector> shape = additive_shape(r, p, bias_grad);
  if (!shape) return;
  additive = compact(r.bias);
  const bool usable_as_given = !visible.defined() && additive.size(3) == p.keys && p.keys % 8 == 0 &&
                               additive.is_contiguous() && misalignment(additive) == 0;
  if (!usable_as_given) {
    // Each row starts at a multiple of 16 bytes.
    const Tensor rows = allocate(q, {(*shape)[0], (*shape)[1], (*shape)[2], round_up(p.keys, 8)}).narrow(3, 0, p.keys);
    additive = additive.defined() ? rows.copy_(additive) : rows.zero_();
    if (visible.defined()) additive.masked_fill_(visible.logical_not(), hidden);
  }
  if (kernel == AtenKernel::efficient) additive = additive.expand({p.batch, q.size(1), p.queries, p.keys});
}

OptionalTensor if_defined(const Tensor& t) { return t.defined() ? OptionalTensor(t) : std::nullopt; }

}  // namespace

std::optional<at::DimVector> additive_shape(const Request& r, const AttentionParams& p, bool bias_grad) {
  const bool with_band = writes_band(r, p, bias_grad);
  if (!with_band && !given(r.mask) && !given(r.bias)) return std::nullopt;
  at::DimVector shape = {1, 1, with_band ? p.queries : 1, p.keys};
  for (const Tensor& t : {compact(r.mask), compact(r.bias)}) {
    if (t.defined()) shape = at::infer_size_dimvector(shape, t.sizes());
  }
  return shape;
}

Forward sdpa_forward(AtenKernel kernel, const Request& r, const AttentionParams& p) {
  const SdpaCall c(kernel, r, p, false);
  if (kernel == AtenKernel::cpu_flash) {
    const auto [out, lse] = at::_scaled_dot_product_flash_attention_for_cpu(c.q, c.k, c.v, 0, c.causal, {}, r.scale);
    return {by_head(out), lse};
  }
  if (kernel == AtenKernel::efficient) {
    // It pads the log-sum-exp. For a row that sees no key, that is 0 like the result, which suits the backward.
    const auto results =
        at::_scaled_dot_product_efficient_attention(c.q, c.k, c.v, if_defined(c.additive), true, 0, c.causal, r.scale);
    const Tensor lse = std::get<1>(results).narrow(2, 0, p.queries);
    if (c.additive.defined() && p.lse.dtype != kAbsent)
      lse.unsqueeze(3).masked_fill_(c.rows_that_see_no_key(), kInfinity);
    return {by_head(std::get<0>(results)), lse};
  }
  const auto results =
      at::_scaled_dot_product_cudnn_attention(c.q, c.k, c.v, if_defined(c.additive), true, 0, c.causal, false, r.scale);
  const Tensor &out = std::get<0>(results), &lse = std::get<1>(results);
  if (c.additive.defined()) {
    const Tensor sees_no_key = c.rows_that_see_no_key();
    out.masked_fill_(sees_no_key, 0);
    lse.masked_fill_(sees_no_key, kInfinity);
  }
  return {by_head(out), lse.squeeze(3)};
}

void sdpa_backward(AtenKernel kernel, const Request& r, const AttentionParams& p, const Tensor& grad,
                   const Forward& saved, Gradients& to) {
  const bool bias_grad = to.bias_varies();
  const SdpaCall c(kernel, r, p, bias_grad);
  const Tensor g = by_head(grad), out = by_head(saved.out), no_seed = allocate(c.q, {}, at::kLong);
  Tensor grad_scores;
  if (kernel == AtenKernel::cpu_flash) {
    std::tie(to.q, to.k, to.v) = at::_scaled_dot_product_flash_attention_for_cpu_backward(
        g, c.q, c.k, c.v, out, saved.lse, 0, c.causal, {}, r.scale);
  } else if (kernel == AtenKernel::efficient) {
    const Tensor lse = at::constant_pad_nd(saved.lse, {0, round_up(p.queries, 32) - p.queries}, kInfinity).contiguous();
    std::tie(to.q, to.k, to.v, grad_scores) = at::_scaled_dot_product_efficient_attention_backward(
        g, c.q, c.k, c.v, c.additive, out, lse, no_seed, no_seed, 0, {true, true, true, bias_grad}, c.causal, r.scale);
  } else {
    std::tie(to.q, to.k, to.v) = at::_scaled_dot_product_cudnn_attention_backward(
        g, c.q, c.k, c.v, out, saved.lse.unsqueeze(3), no_seed, no_seed, c.additive, {}, {}, p.queries, p.keys, 0,
        c.causal, r.scale);
  }
  to.q = by_head(to.q);
  for (Tensor* t : {&to.k, &to.v}) {
    *t = by_head(*t);
    if (t->size(2) != p.kv_heads) *t = t->unflatten(2, {p.kv_heads, p.group}).sum(3);
  }
  if (bias_grad) {
    to.bias = grad_scores.sum_to_size(to.bias.sizes()).contiguous();
  } else if (to.bias.defined()) {
    to.bias.zero_();
  }
}

}  // namespace bt::aten_attention
