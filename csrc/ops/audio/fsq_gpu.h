#pragma once
#include "gpu/memory.h"
#include "ops/audio/fsq.h"

namespace bt {
namespace gpu {

// A block's rows are one array, of which each thread has a pack. There are a multiple of eight, to keep packs aligned.
BT_FN int fsq_rows_per_block(int dims) { return kFlatThreads / dims * kPack; }

template <bool kBackward>
struct FsqQuantize {
  typedef FsqParams Params;
  BT_CONST int kThreads = kFlatThreads;
  struct Shared {
    float range[kMaxFsqDims], shift[kMaxFsqDims];  // reading the params at different indices would serialise a warp
    int count[kMaxFsqDims], digits[kBackward ? 1 : kThreads * kPack];
  };

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* grad,
                        BT_GLOBAL const void* x, BT_GLOBAL void* out, BT_GLOBAL i64* indices) {
    const int height = fsq_rows_per_block(p.dims), first = at.rank * kPack;
    const i64 top = at.block * height;
    const int rows = int(min(p.rows - top, i64(height)));
    const Span own = {top * p.dims + first, 1, rows * p.dims - first, p.dtype, 1};
    const RawPack raw = load_raw(x, own);
    Pack results = kBackward ? load(grad, own) : splat(0.0f);
    if (at.rank < p.dims) {
      shared.range[at.rank] = p.level[at.rank].range.value;
      shared.shift[at.rank] = p.level[at.rank].shift.value;
      shared.count[at.rank] = p.level[at.rank].count;
    }
    barrier();

    const Pack values = unpack(raw, p.dtype);
    int d = first % p.dims;
    BT_UNROLL
    for (int i = 0; i < kPack; ++i, d = d + 1 < p.dims ? d + 1 : 0) {
      const int count = shared.count[d];
      const FsqScale<float> scale = {shared.range[d], shared.shift[d], count & 1 ? 0.0f : 0.5f, float(count / 2)};
      if (kBackward) {
        results.v[i] *= fsq_slope(values.v[i], scale);
      } else {
        const FsqCode<float> code = fsq_code(values.v[i], scale);
        results.v[i] = code.value;
        shared.digits[first + i] = int(code.digit);
      }
    }
    store(out, own, results);
    if (kBackward) return;

    barrier();
    for (int row = at.rank; row < rows; row += kThreads) {
      i64 index = 0;
      for (d = p.dims - 1; d >= 0; --d) index = index * shared.count[d] + shared.digits[row * p.dims + d];
      indices[top + row] = index;
    }
  }
};

BT_KERNEL(FsqQuantize<false>)
BT_KERNEL(FsqQuantize<true>)

}  // namespace gpu
}  // namespace bt
