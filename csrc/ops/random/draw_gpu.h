#pragma once
#include "common/philox.h"
#include "gpu/element.h"
#include "ops/random/draw.h"

namespace bt {
namespace gpu {

// A thread's pack is two blocks of the stream.
struct Draw {
  typedef DrawParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = kFlatThreads;

  static BT_FN void run(Place at, BT_SHARED Shared&, BT_CONSTANT Params& p, BT_GLOBAL const i64* rng,
                        BT_GLOBAL void* out) {
    const i64 first = (at.block * kThreads + at.rank) * kPack;
    if (first >= p.count) return;
    Pack values;
    BT_UNROLL
    for (int i = 0; i < kPack; i += 4) {
      const PhiloxBlock block = stream_block(u64(rng[0]), u64(rng[p.rng_step]), u64(first + i) >> 2);
      BT_UNROLL
      for (int w = 0; w < 4; ++w) values.v[i + w] = drawn(p, float(block.word[w] >> 8), float(block.word[w] & 255u));
    }
    BT_UNROLL
    for (int i = 0; i < kPack; ++i) {
      if (p.distribution == kNormal) values.v[i] = normal_from(p, values.v[i]);
    }
    if (p.out.dtype <= kBF16) return store(out, span(p.out, 0, first, p.count), values);
    BT_UNROLL
    for (int i = 0; i < kPack; ++i) {
      if (first + i < p.count) write_element(out, p.out.dtype, first + i, values.v[i]);
    }
  }
};

BT_KERNEL(Draw)

}  // namespace gpu
}  // namespace bt
