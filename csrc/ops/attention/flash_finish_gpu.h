// What ends a row's softmax, in the kernel that has all of its keys or in the one that merges their splits.
#pragma once
#include "gpu/element.h"
#include "gpu/math.h"
#include "ops/attention/flash.h"

namespace bt {
namespace gpu {

// A weight is exp(score - max_score) / total.
struct FinishedRow {
  float max_score, total;
  float factor;  // takes the weighted values to the result; 0 for a row that saw no key
};

BT_FN float inverse_of(float total) { return total == 0.0f ? 0.0f : quick_reciprocal(total); }

// A row that saw no key gives zeros, whatever the values hold.
BT_FN float normalised(float sum, float factor) { return factor == 0.0f ? 0.0f : sum * factor; }

// Adds the sink. Where `total` is 0, max_score must be kLowestFloat.
BT_FN FinishedRow finish_row(BT_CONSTANT AttentionParams& p, AttentionInputs in, Head h, int row, float max_score,
                             float total) {
  float rescale = total == 0.0f ? 0.0f : 1.0f;
  if (p.sinks.dtype != kAbsent) {
    const float sink = read_float(in.sinks, p.sinks.dtype, query_head(p, h, row) * p.sinks.step);
    const float top = max_number(max_score, sink);
    rescale *= quick_exp(max_score - top);
    total = total * rescale + quick_exp(sink - top);
    max_score = top;
  }
  return {total == 0.0f ? 0.0f : max_score, total, rescale * inverse_of(total)};
}

BT_FN void write_lse(BT_CONSTANT AttentionParams& p, Head h, int row, FinishedRow finished, BT_GLOBAL float* lse) {
  if (p.lse.dtype != kAbsent) lse[row_offset(p, p.lse, h, row)] = finished.max_score + math::log(finished.total);
}

}  // namespace gpu
}  // namespace bt
