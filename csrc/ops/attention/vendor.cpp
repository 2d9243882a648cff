// Hands plain attention in a half type to torch's flash kernels: FlashAttention on CUDA, and AMX on a CPU that has it.
#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/_scaled_dot_product_flash_attention.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_backward.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>

#include "core/settings.h"
#include "ops/attention/request.h"

namespace bt {
namespace {

Tensor by_head(const Tensor& t) { return t.transpose(1, 2); }

bool is_causal(const AttentionParams& p) { return p.right == 0 && p.queries > 1; }

bool is_aligned(const Tensor& t) {
  const Operand o = describe(t);
  return o.wide && (o.stride[0] | o.stride[1] | o.stride[2] | t.size(3)) % 8 == 0;
}

}  // namespace

bool suits_vendor(const Check& check, const Request& r, const AttentionParams& p) {
  const bool plain = !given(r.mask) && !given(r.bias) && !given(r.alibi_slopes) && !given(r.lengths) && !r.packed() &&
                     !r.on_grid() && r.softcap == 0 && r.dropout_p == 0 && p.scale.value > 0 && p.left == kNoLimit &&
                     (p.right == kNoLimit || (p.right == 0 && p.queries == p.keys));
  const bool fits = plain && size_of(p.q.dtype) == 2 && p.k.dtype == p.q.dtype && p.head_size == p.value_size &&
                    p.head_size <= 128 && p.keys > 0 && is_aligned(r.q) && is_aligned(r.k) && is_aligned(r.v);
  if (!fits || !(r.q.is_cpu() || r.q.is_cuda()) || !at::globalContext().userEnabledFlashSDP()) return false;
  const bool faster =
      r.q.is_cuda() || (check.on_cpu() && p.q.dtype == kBF16 && cpu::processor().amx && p.queries >= 64);
  if (!use_vendor(faster)) return false;
  const auto choice = at::SDPBackend(
      at::_fused_sdp_choice(by_head(r.q), by_head(r.k), by_head(r.v), {}, 0, is_causal(p), r.scale, p.group > 1));
  return choice == at::SDPBackend::flash_attention || choice == at::SDPBackend::cudnn_attention;
}

void attend_by_vendor(const Request& r, const AttentionParams& p, const Tensor& out, const Tensor& statistics) {
  const Tensor q = by_head(r.q), k = by_head(r.k), v = by_head(r.v);
  Tensor result, log_total;
  if (q.is_cpu()) {
    std::tie(result, log_total) =
        at::_scaled_dot_product_flash_attention_for_cpu(q, k, v, 0, is_causal(p), {}, r.scale);
  } else {
    const auto all = at::_scaled_dot_product_flash_attention(q, k, v, 0.0, is_causal(p), false, r.scale);
    result = std::get<0>(all), log_total = std::get<1>(all);
  }
  out.copy_(by_head(result));
  if (!statistics.defined()) return;
  statistics.select(3, 0).copy_(by_head(log_total));
  statistics.select(3, 1).fill_(1);
}

void attend_backward_by_vendor(const Request& r, const AttentionParams& p, const Tensor& grad, const Tensor& out,
                               const Tensor& statistics, const Gradients& to) {
  const Tensor q = by_head(r.q), k = by_head(r.k), v = by_head(r.v), g = by_head(grad.contiguous()),
               o = by_head(out.contiguous());
  const Tensor log_total = by_head(statistics.select(3, 0).sub(statistics.select(3, 1).log())).contiguous();
  const Tensor no_seed = allocate(q, {2}, at::kUInt64);
  const auto [grad_q, grad_k, grad_v] =
      q.is_cpu() ? at::_scaled_dot_product_flash_attention_for_cpu_backward(g, q, k, v, o, log_total, 0, is_causal(p),
                                                                            {}, r.scale)
                 : at::_scaled_dot_product_flash_attention_backward(g, q, k, v, o, log_total, {}, {}, p.queries, p.keys,
                                                                    0, is_causal(p), no_seed, no_seed, r.scale);
  to.q.copy_(by_head(grad_q));
  to.k.copy_(by_head(grad_k));
  to.v.copy_(by_head(grad_v));
}

}  // namespace bt
