#include "cpu/convert.h"
#include "cpu/lanes.h"
#include "cpu/random.h"
#include "cpu/threads.h"
#include "ops/random/draw.h"

namespace bt::cpu::BT_ISA {

void draw(const DrawParams& params, const i64* rng, void* out) {
  constexpr i64 kBlocks = 256, kPiece = 4 * kBlocks;
  parallel_for(ceil_div(params.count, kPiece), 4 * kPiece, [&](i64 begin, i64 end) {
    const DrawParams p = params;  // a local copy, which stores cannot alias
    alignas(64) u64 blocks[kBlocks];
    alignas(64) u32 words[kPiece];
    alignas(64) float upper[kPiece], lower[kPiece];
    for (i64 first = begin * kPiece; first < min(end * kPiece, p.count); first += kPiece) {
      const i64 n = min(kPiece, p.count - first), used = round_up(ceil_div(n, 4), 32);
      for (i64 i = 0; i < kBlocks; ++i) blocks[i] = first / 4 + i;
      stream_blocks(rng[0], rng[p.rng_step], blocks, used, words, kBlocks);
      for (i64 group = 0; group < used; group += 32) {
        for (i64 i = group; i < group + 32; ++i) {
          BT_UNROLLED
          for (int w = 0; w < 4; ++w) {
            upper[4 * i + w] = float(int(words[w * kBlocks + i] >> 8));
            lower[4 * i + w] = float(int(words[w * kBlocks + i] & 255));
          }
        }
      }
      void* const target = advance(out, p.out.dtype, first);
      float* const values = p.out.dtype == kF32 ? static_cast<float*>(target) : upper;
      for_lanes<float>(n, [&](i64 i, auto count)
                              BT_INLINE { store(values + i, drawn(p, load(upper + i), load(lower + i)), count); });
      // In a loop of its own, because a processor overlaps short chains of dependent instructions better.
      for_lanes<float>(p.distribution == kNormal ? n : 0, [&](i64 i, auto count) BT_INLINE {
        store(values + i, normal_from(p, load(values + i, count)), count);
      });
      if (values == upper) scatter(values, 1, n, {target, p.out.dtype, 0, 1});
    }
  });
}

}  // namespace bt::cpu::BT_ISA
