// A summary of the mask, so that a kernel skips the tiles that it hides, and reads it only in those that it cuts.
#pragma once
#include "ops/attention/bounds.h"

namespace bt {
namespace gpu {

// An entry stands for `rows` rows and 32 keys. Its low half has a bit for each key that one of the rows sees, and its
// high half for each that they all see. The strides are in entries, and 0 where the mask broadcasts.
struct MaskSummary {
  i64 batch_stride, head_stride, tile_stride;
  int rows;
};

BT_CONST int kSummaryKeys = 32;

BT_FN bool has_mask(BT_CONSTANT AttentionParams& p) { return p.mask.dtype != kAbsent; }

BT_FN BT_GLOBAL const i64* entries_of(BT_GLOBAL const i64* entries, BT_CONSTANT MaskSummary& s, Head h, int tile) {
  return entries + h.b * s.batch_stride + h.index * s.head_stride + tile * s.tile_stride;
}

struct SummariseMaskParams {
  AttentionParams call;
  MaskSummary summary;
  i64 heads, tiles;  // that have entries of their own
};

// A warp for each entry, and a lane for each key.
struct SummariseMask {
  typedef SummariseMaskParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = 128, kEntries = kThreads / kWarp;

  static BT_FN void run(Place at, BT_SHARED Shared&, BT_CONSTANT Params& s, BT_ATTENTION_INPUTS,
                        BT_GLOBAL i64* entries) {
    BT_CONSTANT AttentionParams& p = s.call;
    const AttentionInputs in = BT_GATHER_INPUTS;
    const i64 entry = at.block * kEntries + warp_of(at);
    i64 b = entry;
    const i64 key = pop_index(b, s.summary.tile_stride) * kSummaryKeys + lane_of(at);
    const int first_row = int(pop_index(b, s.tiles)) * s.summary.rows;
    const i64 index = pop_index(b, s.heads);
    const Head h = head_of(p, in, b, index);
    if (h.keys < 0 || h.keys > p.keys || h.queries < 0 || h.queries > p.queries) return;  // the next kernel reports it

    // Whole queries, though the tile may have only some heads of its first and last.
    const int begin = first_row / p.group, end = min(ceil_div(first_row + s.summary.rows, p.group), int(h.queries));
    const Range in_band = seeing_queries(p, h, key, key);
    const int first = max(begin, int(in_band.begin));
    const int last = key < h.keys ? min(end, int(in_band.end)) : first;
    const int queries = p.mask.stride[2] == 0 ? min(last - first, 1) : last - first;
    bool any = false, all = first == begin && last == end;
    for (int head = 0; head < (p.mask.stride[1] == 0 ? 1 : p.group); ++head) {
      const i64 start = offset(p.mask, b, query_head(p, h, head), first) + key * p.mask.step;
      for (int i = 0; i < queries; ++i) {
        touch(mask + start + i * p.mask.stride[2], 1);
        const bool kept = mask[start + i * p.mask.stride[2]] != 0;
        any |= kept;
        all &= kept;
      }
    }
    const u64 bits = reduce_lanes<Or>((u64(any) | u64(all) << kSummaryKeys) << lane_of(at), kWarp);
    if (lane_of(at) == 0) entries[entry] = i64(bits);
  }
};

BT_KERNEL(SummariseMask)

}  // namespace gpu
}  // namespace bt
