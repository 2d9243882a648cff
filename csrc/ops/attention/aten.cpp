// Chooses among ATen's attention kernels, and converts between their log-sum-exp and our statistics.
#include "ops/attention/aten.h"

#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <c10/core/GradMode.h>

#include "host/settings.h"

namespace bt {

using namespace aten_attention;

Tensor aten_attention::aligned(const Tensor& t) {
  bool fits = t.stride(-1) == 1 && misalignment(t) == 0;
  for (i64 d = 0; d + 1 < t.dim(); ++d) fits &= t.stride(d) > 0 && t.stride(d) % 8 == 0;
  return fits ? t : allocate(t).copy_(t);
}

bool aten_attention::is_causal(const AttentionParams& p) {
  return p.right == 0 && p.queries == p.keys && p.queries > 1;
}

bool aten_attention::has_band(const AttentionParams& p) {
  return p.left != kNoLimit || (p.right < p.queries - 1 && !is_causal(p));
}

namespace {

// No kernel of ATen's has our dropout stream, a softcap, ALiBi or sinks. A GPU's grid has 16 bits for the batch and the
// heads.
bool is_expressible(const Request& r, const AttentionParams& p) {
  const bool plain_scores = !given(r.alibi_slopes) && !given(r.sinks) && !r.on_grid() && r.softcap == 0 &&
                            r.dropout_p == 0 && p.scale.value > 0;
  const bool one_dtype = p.k.dtype == p.q.dtype && (!given(r.bias) || p.bias.dtype == p.q.dtype);
  const bool sizes_fit = p.head_size % 8 == 0 && p.value_size % 8 == 0 && p.batch > 0 && p.queries > 0 && p.keys > 0 &&
                         max(p.batch, r.q.size(-2)) <= UINT16_MAX;
  return plain_scores && one_dtype && sizes_fit && !given(r.lengths);
}

// What SDPA would run for dense operands of this call's sizes, with so many key heads. It knows the card, the build
// and the user's settings.
at::SDPBackend sdpa_choice(const Request& r, const AttentionParams& p, i64 kv_heads,
                           const std::optional<at::DimVector>& mask_shape, Purpose purpose) {
  const at::AutoDispatchBelowADInplaceOrView plain_views;
  const Tensor row = allocate(r.q, {max<i64>(p.keys, kMaxHead)});
  const auto dummy = [&](at::IntArrayRef shape, bool wants_gradient) {
    return row.as_strided(shape, {0, 0, 0, 1}).set_requires_grad(wants_gradient);
  };
  const i64 heads = r.q.size(-2);
  const Tensor q = dummy({p.batch, heads, p.queries, p.head_size}, purpose.training),
               k = dummy({p.batch, kv_heads, p.keys, p.head_size}, false),
               v = dummy({p.batch, kv_heads, p.keys, p.value_size}, false);
  const OptionalTensor mask = mask_shape ? OptionalTensor(dummy(*mask_shape, purpose.bias_grad)) : std::nullopt;
  // Some kernels have a forward for sizes that their backward lacks.
  const c10::AutoGradMode recording(purpose.training);
  try {
    return at::SDPBackend(at::_fused_sdp_choice(q, k, v, mask, 0, is_causal(p), r.scale, kv_heads != heads));
  } catch (const std::exception&) {  // the user has turned off every kernel that could serve
    return at::SDPBackend::error;
  }
}

AtenKernel choose_on_cpu(const Request& r, const AttentionParams& p, Purpose purpose) {
  const bool plain = !given(r.mask) && !given(r.bias) && !r.packed() && !has_band(p);
  if (!plain || size_of(p.q.dtype) != 2 || p.head_size != p.value_size || p.head_size > 128) return AtenKernel::none;
  if (!use_aten(p.q.dtype == kBF16 && cpu::processor().amx && p.queries >= 64)) return AtenKernel::none;
  const bool available = sdpa_choice(r, p, p.kv_heads, {}, purpose) == at::SDPBackend::flash_attention;
  return available ? AtenKernel::cpu_flash : AtenKernel::none;
}

// SDPA takes cuDNN's kernel on the cards that have FlashAttention too, and on no other.
bool can_use_flash(const Request& r, const AttentionParams& p, Purpose purpose) {
  if (!flash_means_the_same(r, p) || !at::globalContext().userEnabledFlashSDP()) return false;
  const at::SDPBackend choice = sdpa_choice(r, p, p.kv_heads, {}, purpose);
  return choice == at::SDPBackend::flash_attention || choice == at::SDPBackend::cudnn_attention;
}

// Memory must stay linear in the length. So an additive mask, or its gradient, is no larger than a tensor that the
// caller gave, or than this many elements.
constexpr i64 kMaxScores = 1 << 27;

bool is_small_enough(const Request& r, const AttentionParams& p, const at::DimVector& mask_shape, bool bias_grad) {
  const i64 scores = bias_grad ? p.batch * r.q.size(-2) * p.queries * p.keys : c10::multiply_integers(mask_shape);
  const auto stored = [](const OptionalTensor& t) {
    return given(t) ? min<i64>(t->numel(), t->storage().nbytes() / t->element_size()) : 0;
  };
  return scores <= max(kMaxScores, max(stored(r.mask), stored(r.bias)));
}

// With an additive mask ATen computes every score and does not split the keys, and K and V are copied on the way.
bool ours_is_faster_with_a_mask(const AttentionParams& p, Purpose purpose) {
  const bool few_rows = !purpose.training && p.queries * p.group <= kMaxRowsToSplit && p.keys >= 8 * p.queries;
  const bool narrow_window = 8 * (p.left + p.right + 1) < p.keys;
  return few_rows || narrow_window;
}

AtenKernel choose_on_cuda(const Request& r, const AttentionParams& p, Purpose purpose) {
  if (!use_aten(true)) return AtenKernel::none;
  if ((r.packed() || has_band(p)) && can_use_flash(r, p, purpose)) return AtenKernel::flash;
  if (r.packed()) return AtenKernel::none;

  const std::optional<at::DimVector> mask_shape = additive_shape(r, p, purpose.bias_grad);
  if (mask_shape && !is_small_enough(r, p, *mask_shape, purpose.bias_grad)) return AtenKernel::none;
  if (mask_shape && !use_aten(!ours_is_faster_with_a_mask(p, purpose))) return AtenKernel::none;
  at::SDPBackend choice = sdpa_choice(r, p, p.kv_heads, mask_shape, purpose);
  if (choice == at::SDPBackend::flash_attention && flash_means_the_same(r, p)) return AtenKernel::flash;
  if (choice == at::SDPBackend::cudnn_attention && !purpose.bias_grad) return AtenKernel::cudnn;
  // The memory-efficient kernel is given a copy of the keys for each query head.
  if (p.group > 1) choice = sdpa_choice(r, p, r.q.size(-2), mask_shape, purpose);
  const bool efficient =
      choice == at::SDPBackend::efficient_attention ||
      (choice == at::SDPBackend::cudnn_attention && at::globalContext().userEnabledMemEfficientSDP());
  return efficient ? AtenKernel::efficient : AtenKernel::none;
}

}  // namespace

AtenKernel choose_aten_kernel(const Check& check, const Request& r, const AttentionParams& p, Purpose purpose) {
  if (!is_expressible(r, p)) return AtenKernel::none;
  if (check.on_cpu()) return choose_on_cpu(r, p, purpose);
  return cuda_capability(r.q) > 0 ? choose_on_cuda(r, p, purpose) : AtenKernel::none;
}

void attend_by_aten(AtenKernel kernel, const Request& r, const AttentionParams& p, Results& to) {
  // Autograd must not take the result for a view.
  const at::AutoDispatchBelowADInplaceOrView plain_views;
  const Forward found = kernel == AtenKernel::flash ? flash_forward(r, p) : sdpa_forward(kernel, r, p);
  to.out = found.out.contiguous();
  if (to.remainder.defined()) to.remainder.zero_();
  if (to.lse.defined()) to.lse.copy_(found.lse).masked_fill_(found.lse.isinf(), -math::infinity());
  if (!to.statistics.defined()) return;
  // A weight is exp(score - lse) times 1, or in a row that sees no key, times 0.
  const Tensor lse = found.lse.transpose(-1, -2), sees_no_key = lse.isinf();
  to.statistics.select(-1, 0).copy_(lse).masked_fill_(sees_no_key, 0);
  to.statistics.select(-1, 1).copy_(sees_no_key.logical_not());
}

void attend_backward_by_aten(AtenKernel kernel, const Request& r, const AttentionParams& p, const Tensor& grad,
                             const Results& saved, Gradients& to) {
  const at::AutoDispatchBelowADInplaceOrView plain_views;
  // Where a row sees no key, every score is hidden, and any finite number gives weights of 0.
  const Tensor max_score = saved.statistics.select(-1, 0), inverse = saved.statistics.select(-1, 1);
  const Tensor lse = max_score.sub(inverse.log()).masked_fill_(inverse.eq(0), 0).transpose(-1, -2).contiguous();
  const Tensor out = saved.remainder.defined() ? saved.out.add(saved.remainder) : saved.out;
  const Forward forward = {aligned(out.contiguous()), lse};
  const Tensor dense_grad = aligned(grad.contiguous());
  if (kernel == AtenKernel::flash) {
    flash_backward(r, p, dense_grad, forward, to);
  } else {
    sdpa_backward(kernel, r, p, dense_grad, forward, to);
  }
  for (Tensor* t : {&to.q, &to.k, &to.v}) *t = t->contiguous();
}

}  // namespace bt
