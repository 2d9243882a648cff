// What the GPU attention kernels share.
#pragma once
#include "gpu/memory.h"
#include "gpu/reduce.h"
#include "ops/attention/attention.h"

namespace bt {
namespace gpu {

// A sequence's length, or 0 if it is out of range.
BT_FN i64 checked_length(Place at, BT_CONSTANT AttentionParams& p, BT_GLOBAL const void* lengths, i64 b) {
  const i64 length = read_index(lengths, p.lengths, b);
  if (length >= 0 && length <= p.capacity) return length;
  if (at.rank == 0) report(at, "brotensor::flash_attention_decode: lengths must fit in the cache, got ", length);
  return 0;
}

BT_FN float score_of(BT_CONSTANT AttentionParams& p, float dot) {
  const float score = dot * p.scale.value;
  return p.softcap.value > 0.0f ? p.softcap.value * math::tanh(score / p.softcap.value) : score;
}

// exp(score - peak), where both may be -inf.
BT_FN float weight_of(float score, float peak) { return math::exp(score - (peak == -math::infinity() ? 0.0f : peak)); }

// A row that saw no key gives zeros.
BT_FN Pack normalised(Pack sums, float total) {
  const float inverse = 1.0f / total;
  BT_UNROLL
  for (int i = 0; i < kPack; ++i) sums.v[i] = total == 0.0f ? 0.0f : sums.v[i] * inverse;
  return sums;
}

}  // namespace gpu
}  // namespace bt
