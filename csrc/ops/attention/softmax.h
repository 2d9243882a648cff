// What the GPU attention kernels share.
#pragma once
#include "gpu/collectives.h"
#include "gpu/memory.h"
#include "ops/attention/flash.h"

namespace bt {
namespace gpu {

BT_FN bool fits(i64 first, i64 count, i64 maximum, i64 total) {
  return first >= 0 && count >= 0 && count <= maximum && first <= total - count;
}

// Whether a packed sequence's offsets are in range. If not, a thread that `reports` says so.
BT_FN bool check_packed(Place at, BT_CONSTANT AttentionParams& p, Head h, bool reports) {
  const bool queries_fit = fits(h.first_query, h.queries, p.queries, p.packed_queries);
  if (queries_fit && fits(h.first_key, h.keys, p.keys, p.packed_keys)) return true;
  if (reports && !queries_fit) {
    report(at,
           "brotensor::flash_attention_varlen: cu_seqlens_q must rise within q, by at most max_seqlen_q, got a fault "
           "in sequence ",
           h.b);
  } else if (reports) {
    report(at,
           "brotensor::flash_attention_varlen: cu_seqlens_k must rise within k, by at most max_seqlen_k, got a fault "
           "in sequence ",
           h.b);
  }
  return false;
}

// A sequence whose bounds are out of range is reported, and has no keys.
BT_FN Head checked_head(Place at, BT_CONSTANT AttentionParams& p, AttentionInputs in, i64 b, i64 index) {
  Head h = head_of(p, in, b, index);
  if (!p.packed) {
    if (h.keys >= 0 && h.keys <= p.keys) return h;
    if (at.rank == 0) report(at, "brotensor::flash_attention_decode: lengths must fit in the cache, got ", h.keys);
    h.keys = 0;
    return h;
  }
  if (check_packed(at, p, h, at.rank == 0)) return h;
  return {b, 0, 0, 0, 0, int(index)};
}

// Where a sequence's keys are split among blocks, each leaves a state for each of its rows, in float32: the weighted
// values, then a pack with the maximum and the weights' sum.
BT_FN int state_size(BT_CONSTANT AttentionParams& p) { return round_up(p.value_size, kPack) + kPack; }

BT_FN i64 state_offset(BT_CONSTANT AttentionParams& p, i64 b, i64 head, int row, i64 split) {
  return (((b * p.kv_heads + head) * p.queries * p.group + row) * p.splits + split) * state_size(p);
}

BT_FN float read_float(BT_GLOBAL const void* data, DType dtype, i64 at) {
  return load(data, Span{at, 1, 1, dtype, 0}).v[0];
}

BT_FN bool has_bias(BT_CONSTANT AttentionParams& p) { return p.bias.dtype != kAbsent || p.slopes.dtype != kAbsent; }

// The bias and the distance's share of one score, where there is no grid.
BT_FN float bias_of(BT_CONSTANT AttentionParams& p, AttentionInputs in, Head h, int row, i64 key) {
  float sum = p.bias.dtype == kAbsent ? 0.0f : read_float(in.bias, p.bias.dtype, score_offset(p, p.bias, h, row, key));
  if (p.slopes.dtype != kAbsent) sum -= slope_of(p, in, h, row) * math::abs(float(position_of(p, h, row) - key));
  return sum;
}

BT_FN float score_of(BT_CONSTANT AttentionParams& p, float dot) {
  const float score = dot * p.scale.value;
  return p.softcap.value > 0.0f ? p.softcap.value * math::tanh(score / p.softcap.value) : score;
}

// exp(score - maximum), where both may be -inf.
BT_FN float weight_of(float score, float max_score) {
  return math::exp(score - (max_score == -math::infinity() ? 0.0f : max_score));
}

// A row that saw no key gives zeros.
BT_FN Pack normalised(Pack sums, float total) {
  const float inverse = 1.0f / total;
  BT_UNROLL
  for (int i = 0; i < kPack; ++i) sums.v[i] = total == 0.0f ? 0.0f : sums.v[i] * inverse;
  return sums;
}

}  // namespace gpu
}  // namespace bt
