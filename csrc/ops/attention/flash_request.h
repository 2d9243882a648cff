// One call of any attention op, and what can be done with it.
#pragma once
#include "host/check.h"
#include "ops/attention/flash.h"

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
  bool deterministic = false;  // of the backward
  OptionalTensor sinks = {};
  OptionalTensor lengths = {};  // k and v are caches, and the mask is [B, Lmax]
  OptionalTensor block_table = {};
  i64 max_splits = 0;

  bool packed() const { return given(cu_seqlens_q) || given(cu_seqlens_k); }
  bool on_grid() const { return given(rel_pos_h) || given(rel_pos_w); }
};

// Those that are not wanted are undefined. Only the backward needs the last two.
struct Results {
  Tensor out, lse = {}, statistics = {}, remainder = {};
};

// Up to this many rows of a key head, a GPU that decodes splits the keys among its blocks.
inline constexpr i64 kMaxRowsToSplit = 256;

// Both functions fill the tensors of `to`, or replace them with others like them.
void attend(const Check& check, const Request& r, Results& to);

// Those that are not wanted are undefined.
struct Gradients {
  Tensor q, k, v, bias, rel_pos_h, rel_pos_w, sinks;

  // Whether the bias differs between keys. Only then do the kernels sum its gradient.
  bool bias_varies() const { return bias.defined() && bias.dim() > 0 && bias.size(-1) > 1; }
};

// `grad` has the gradient of `out`, and perhaps that of `lse`.
void attend_backward(const Check& check, const Request& r, const Results& grad, const Results& saved, Gradients& to);

}  // namespace bt
