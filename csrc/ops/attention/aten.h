// Hands attention to ATen's fused kernels, where one means the same as ours and is faster.
#pragma once
#include "ops/attention/flash_request.h"

namespace bt {

// The last three are CUDA's: FlashAttention, cuDNN's, and the memory-efficient one.
enum class AtenKernel { none, cpu_flash, flash, cudnn, efficient };

// What a call is for. A forward that keeps statistics is `training`, and so is a backward.
struct Purpose {
  bool training = false, bias_grad = false;
};

// `p` describes the request.
AtenKernel choose_aten_kernel(const Check& check, const Request& r, const AttentionParams& p, Purpose purpose);

// These put ATen's own tensors in the place of the result and the gradients. Statistics are converted both ways, so
// the backward of any kernel can follow the forward of any other.
void attend_by_aten(AtenKernel kernel, const Request& r, const AttentionParams& p, Results& to);
void attend_backward_by_aten(AtenKernel kernel, const Request& r, const AttentionParams& p, const Tensor& grad,
                             const Results& saved, Gradients& to);

// What aten.cpp shares with the files that call the kernels.
namespace aten_attention {

// `out` is laid out as q is. `lse`, the log-sum-exp, is [B, H, Lq], or packed [H, total], and infinite for a row that
// sees no key.
struct Forward {
  Tensor out, lse;
};

// The operand itself if the kernels can read it in 16-byte pieces, and else a copy.
Tensor aligned(const Tensor& t);

// Whether the call has a causal limit or a window that SDPA's `is_causal` cannot say.
bool has_band(const AttentionParams& p);
// Whether `is_causal` holds, perhaps with a window on the left.
bool is_causal(const AttentionParams& p);

// aten_flash.cpp: windows and packed sequences.
bool flash_means_the_same(const Request& r, const AttentionParams& p);
Forward flash_forward(const Request& r, const AttentionParams& p);
void flash_backward(const Request& r, const AttentionParams& p, const Tensor& grad, const Forward& saved,
                    Gradients& to);

// aten_sdpa.cpp: the other kernels, which take everything that hides a key as one additive mask.
// Its shape, or none if the call needs no such mask.
std::optional<at::DimVector> additive_shape(const Request& r, const AttentionParams& p, bool bias_grad);
Forward sdpa_forward(AtenKernel kernel, const Request& r, const AttentionParams& p);
void sdpa_backward(AtenKernel kernel, const Request& r, const AttentionParams& p, const Tensor& grad,
                   const Forward& saved, Gradients& to);

}  // namespace aten_attention
}  // namespace bt
