// What ATen's FlashAttention needs around it for packed sequences. It trusts their offsets, and ignores other rows.
#pragma once
#include "ops/attention/bounds.h"

namespace bt {
namespace gpu {

// One block copies both sides' offsets to int32 [2, sequences + 1]. After a fault, which it reports, every sequence is
// empty.
struct CheckOffsets {
  typedef AttentionParams Params;
  BT_CONST int kThreads = 256;
  struct Shared {
    float slots[kThreads / kWarp];
  };

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* query_bounds,
                        BT_GLOBAL const void* key_bounds, BT_GLOBAL void* checked) {
    AttentionInputs in = {};
    in.query_bounds = query_bounds;
    in.key_bounds = key_bounds;
    float faults = 0.0f;
    for (i64 b = at.rank; b < p.batch; b += kThreads) faults += float(!check_packed(at, p, head_of(p, in, b, 0), true));
    const bool valid = reduce_block<Sum, kThreads>(at, shared.slots, faults) == 0.0f;

    BT_GLOBAL int* to = (BT_GLOBAL int*)checked;
    for (i64 b = at.rank; b <= p.batch; b += kThreads) {
      to[b] = valid ? int(read_index(query_bounds, p.query_bounds, b)) : 0;
      to[p.batch + 1 + b] = valid ? int(read_index(key_bounds, p.key_bounds, b)) : 0;
    }
  }
};

struct FillOutsideParams {
  i64 rows, width, sequences;
  DType dtype;
  float value;
};

// Fills the rows of a dense [rows, width] that lie before the first of the checked offsets or after the last. There are
// usually none, so a few blocks take turns.
struct FillOutside {
  typedef FillOutsideParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = 256, kBlocks = 64;

  static BT_FN void fill(Place at, BT_CONSTANT Params& p, BT_GLOBAL void* data, i64 begin, i64 end) {
    for (i64 i = begin + (at.block * kThreads + at.rank) * kPack; i < end; i += kBlocks * kThreads * kPack)
      store(data, Span{i, 1, end - i, p.dtype, 1}, splat(p.value));
  }

  static BT_FN void run(Place at, BT_SHARED Shared&, BT_CONSTANT Params& p, BT_GLOBAL const void* offsets,
                        BT_GLOBAL void* data) {
    fill(at, p, data, 0, read_index(offsets, kI32, 0) * p.width);
    fill(at, p, data, read_index(offsets, kI32, p.sequences) * p.width, p.rows * p.width);
  }
};

BT_KERNEL(CheckOffsets)
BT_KERNEL(FillOutside)

}  // namespace gpu
}  // namespace bt
