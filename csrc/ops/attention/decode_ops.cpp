#include "host/library.h"
#include "ops/attention/operands.h"

namespace bt {
namespace {

template <bool kWithLse>
auto flash_attention_decode(const Tensor& q, const Tensor& k_cache, const Tensor& v_cache, const Tensor& lengths,
                            const OptionalTensor& key_mask, int64_t window, std::optional<double> scale, double softcap,
                            int64_t lookahead, const OptionalTensor& alibi_slopes, const OptionalTensor& sinks,
                            const OptionalTensor& block_table, const OptionalTensor& cu_seqlens_q,
                            std::optional<SymInt> max_seqlen_q, int64_t max_splits) {
  const Check check("flash_attention_decode", "q", q);
  const bool packed = given(cu_seqlens_q);
  check.rank("q", q, packed ? 3 : 4, packed ? "[total, H, D] with cu_seqlens_q" : "[B, Lq, H, D]");
  const SymInt batch = packed ? check_offsets(check, "cu_seqlens_q", *cu_seqlens_q) : q.sym_size(0);
  if (max_seqlen_q) {
    check.that(packed, "max_seqlen_q", "must come with cu_seqlens_q, got ", *max_seqlen_q, " without it");
    check.that(max_seqlen_q->sym_ge(0), "max_seqlen_q", "must not be negative, got ", *max_seqlen_q);
  }
  const SymInt capacity = check_caches(check, k_cache, v_cache, block_table, batch, q.sym_size(-1));
  check.that(window >= 0, "window", "must not be negative, got ", window);
  check_window(check, "lookahead", lookahead);
  check.that(max_splits >= 0, "max_splits", "must not be negative, got ", max_splits);
  const Request r = {.q = q,
                     .k = k_cache,
                     .v = v_cache,
                     .mask = key_mask,
                     .cu_seqlens_q = cu_seqlens_q,
                     .max_seqlen_q = max_seqlen_q.value_or(q.sym_size(0)),
                     .window_left = window - 1,
                     .window_right = lookahead,
                     .scale = scale,
                     .softcap = softcap,
                     .alibi_slopes = alibi_slopes,
                     .sinks = sinks,
                     .lengths = lengths,
                     .block_table = block_table,
                     .max_splits = max_splits};
  check_heads(check, r, "k_cache", "v_cache");
  check.per_sequence("lengths", lengths, batch);
  if (given(key_mask)) {
    check.dtype("key_mask", *key_mask, at::kBool);
    check.shape("key_mask", *key_mask, {batch, capacity});
  }
  check_scoring(check, r, batch);
  Results results = allocate_results(check, r, "v_cache", kWithLse);
  if (!check.fake()) attend(check, r, results);
  return out_and_lse<kWithLse>(results);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  const std::string arguments =
      "(Tensor q, Tensor k_cache, Tensor v_cache, Tensor lengths, Tensor? key_mask=None, int window=0, "
      "float? scale=None, float softcap=0., int lookahead=0, Tensor? alibi_slopes=None, Tensor? sinks=None, "
      "Tensor? block_table=None, Tensor? cu_seqlens_q=None, SymInt? max_seqlen_q=None, int max_splits=0)";
  define(m, ("flash_attention_decode" + arguments + " -> Tensor").c_str(), flash_attention_decode<false>);
  define(m, ("flash_attention_decode.lse" + arguments + " -> (Tensor, Tensor)").c_str(), flash_attention_decode<true>);
}

}  // namespace bt
