// One call of any attention op, and what can be done with it.
#pragma once
#include "core/check.h"
#include "ops/attention/attention.h"

namespace bt {

struct Request {
  const Tensor &q, &k, &v;
  OptionalTensor mask = {}, bias = {};
  OptionalTensor cu_seqlens_q = {}, cu_seqlens_k = {};
  SymInt max_seqlen_q = 0, max_seqlen_k = 0;
  bool causal = false;
  i64 window_left = -1, window_right = -1;
  std::optional<double> scale = {};
  double softcap = 0, dropout_p = 0;
  OptionalTensor rng = {}, alibi_slopes = {};
  OptionalTensor rel_pos_h = {}, rel_pos_w = {};
  i64 grid_h = 0, grid_w = 0;
  OptionalTensor lengths = {};  // k and v are caches, and the mask is [B, Lmax]

  bool packed() const { return given(cu_seqlens_q) || given(cu_seqlens_k); }
  bool on_grid() const { return given(rel_pos_h) || given(rel_pos_w); }
};

// What only the backward needs may be undefined.
struct Results {
  Tensor out, statistics = {}, remainder = {};
};

void attend(const Check& check, const Request& r, const Results& to);

// Those that are not wanted are undefined.
struct Gradients {
  Tensor q, k, v, bias, rel_pos_h, rel_pos_w;
};

void attend_backward(const Check& check, const Request& r, const Tensor& grad, const Results& saved,
                     const Gradients& to);

// torch's flash attention, where it means the same and is faster. `p` describes the request.
bool suits_vendor(const Check& check, const Request& r, const AttentionParams& p);
void attend_by_vendor(const Request& r, const AttentionParams& p, const Tensor& out, const Tensor& statistics);
void attend_backward_by_vendor(const Request& r, const AttentionParams& p, const Tensor& grad, const Tensor& out,
                               const Tensor& statistics, const Gradients& to);

}  // namespace bt
