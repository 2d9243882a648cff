// Calls ATen's FlashAttention. It takes our layout, and also aligns the last query with the last key.
#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/searchsorted.h>

#include "ops/attention/aten.h"
#include "ops/attention/offsets_gpu.h"

namespace bt::aten_attention {
namespace {

// A call in FlashAttention's terms.
struct FlashCall {
  FlashCall(const Request& r, const AttentionParams& p);

  Tensor q, k, v;
  Tensor query_offsets, key_offsets;  // int32, checked, and undefined for a dense call
  i64 max_queries, max_keys;
  i64 left, right;       // -1 for no limit
  i64 skipped_keys = 0;  // at the start of a dense call's
};

bool are_one_tensor(const Tensor& a, const Tensor& b) {
  return a.const_data_ptr() == b.const_data_ptr() && a.strides() == b.strides() && a.dtype() == b.dtype();
}

// [total, 1, 1]: the keys that come before the window of their sequence's first query.
Tensor before_windows(const FlashCall& call) {
  const Tensor ends = call.key_offsets.slice(0, 1), rows = at::arange(call.k.size(0), ends.options());
  const Tensor first_seen = ends.sub(call.query_offsets.diff()).sub_(call.left);
  const Tensor sequence = at::searchsorted(ends, rows, false, /*right=*/true).clamp_max_(ends.size(0) - 1);
  return rows.lt(first_seen.index_select(0, sequence)).view({-1, 1, 1});
}

// The kernel reads whole tiles, and multiplies the hidden values by 0. So keys that no query sees, which may hold NaN,
// are left out or cleared.
FlashCall::FlashCall(const Request& r, const AttentionParams& p)
    : q(aligned(r.q)),
      k(aligned(r.k)),
      v(aligned(r.v)),
      max_queries(p.queries),
      max_keys(p.keys),
      left(p.left == kNoLimit ? -1 : p.left),
      right(p.right == kNoLimit ? -1 : p.right) {
  if (!r.packed()) {
    skipped_keys = max<i64>(p.keys - p.queries - p.left, 0);
    k = k.slice(1, skipped_keys);
    v = v.slice(1, skipped_keys);
    max_keys -= skipped_keys;
    return;
  }
  // Two quirks of the kernel. With max_seqlen_q = 1 it assumes that no sequence is empty. And it takes a window as long
  // as the keys to mean no window, which is wrong where there are more queries than keys.
  max_queries = max<i64>(p.queries, 2);
  max_keys = max(p.keys, max_queries);
  const Tensor checked = allocate(q, {2, p.batch + 1}, at::kInt);
  gpu::launch<gpu::CheckOffsets>(1, p, *r.cu_seqlens_q, *r.cu_seqlens_k, checked);
  query_offsets = checked[0];
  key_offsets = checked[1];
  if (left >= 0 && !are_one_tensor(*r.cu_seqlens_q, *r.cu_seqlens_k)) {
    const Tensor unseen = before_windows(*this);
    k = k.masked_fill(unseen, 0);
    v = v.masked_fill(unseen, 0);
  }
}

// The kernel leaves the rows outside all sequences unwritten.
Tensor fill_outside(const Tensor& rows, const Tensor& offsets, float value = 0) {
  const Tensor dense = rows.contiguous();
  const gpu::FillOutsideParams p = {dense.size(0), dense.numel() / dense.size(0), offsets.size(0) - 1, dtype_of(dense),
                                    value};
  gpu::launch<gpu::FillOutside>(gpu::FillOutside::kBlocks, p, offsets, dense);
  return dense;
}

}  // namespace

bool flash_means_the_same(const Request& r, const AttentionParams& p) {
  if (given(r.mask) || given(r.bias) || size_of(p.q.dtype) != 2 || p.head_size != p.value_size) return false;
  if (r.packed()) return max(p.packed_queries, p.packed_keys) <= INT32_MAX;
  // It confuses a window on the right of Lk keys with none. They differ for a query that stands before the first key.
  const bool unlimited = p.left == kNoLimit && p.right == kNoLimit;
  return p.queries <= p.keys || p.right < p.keys || unlimited;
}

Forward flash_forward(const Request& r, const AttentionParams& p) {
  const FlashCall c(r, p);
  const auto if_packed = [&](const Tensor& t) { return r.packed() ? OptionalTensor(t) : std::nullopt; };
  const auto results =
      at::_flash_attention_forward(c.q, c.k, c.v, if_packed(c.query_offsets), if_packed(c.key_offsets), c.max_queries,
                                   c.max_keys, 0, /*is_causal=*/false, false, r.scale, c.left, c.right);
  const Tensor &out = std::get<0>(results), &lse = std::get<1>(results);
  if (!r.packed()) return {out, lse};
  return {fill_outside(out, c.query_offsets), fill_outside(lse.t(), c.query_offsets, math::infinity()).t()};
}

void flash_backward(const Request& r, const AttentionParams& p, const Tensor& grad, const Forward& saved,
                    Gradients& to) {
  const FlashCall c(r, p);
  const Tensor no_seed = allocate(c.q, {2}, at::kUInt64);
  std::tie(to.q, to.k, to.v) =
      at::_flash_attention_backward(grad, c.q, c.k, c.v, saved.out, saved.lse, c.query_offsets, c.key_offsets,
                                    c.max_queries, c.max_keys, 0, false, no_seed, no_seed, r.scale, c.left, c.right);
  if (r.packed()) to.q = fill_outside(to.q, c.query_offsets);
  for (Tensor* t : {&to.k, &to.v}) {
    if (r.packed()) *t = fill_outside(*t, c.key_offsets);
    if (c.skipped_keys > 0) *t = at::constant_pad_nd(*t, {0, 0, 0, 0, c.skipped_keys, 0});
  }
}

}  // namespace bt::aten_attention
