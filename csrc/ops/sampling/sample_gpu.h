#pragma once
#include "gpu/memory.h"
#include "gpu/reduce.h"
#include "math/philox.h"
#include "ops/sampling/sample.h"

namespace bt {
namespace gpu {

// A block per row, and no sort. Each filter is a least key, found a byte at a time from histograms. Weights
// are integers, in units of 2^-38, so that their sums do not depend on the order of the atomics.
struct Sample {
  typedef SampleParams Params;
  BT_CONST int kThreads = 256, kBins = kThreads;
  struct Shared {
    u64 slots[kThreads / kWarp];
    u64 rest;
    u32 count[kBins], low[kBins], high[kBins];
    int picked;
  };

  struct Logits {
    BT_CONSTANT Params* p;
    BT_GLOBAL const void* data;
    i64 row;
    float best;
  };

  static BT_FN Pack load_logits(Logits x, i64 column, i64 end) {
    return load(x.data, span(x.p->logits, x.row, column, end));
  }

  static BT_FN float distance(Logits x, float logit) {
    return logit == x.best ? 0.0f : (x.best - logit) * x.p->inverse_temperature;
  }

  // Larger for a better token. The first byte, the distance in eighths of a nat, adds nothing to the order:
  // it spreads the first histogram, where a float's own first byte would have every atomic collide.
  static BT_FN u64 key(Logits x, float logit, i64 index) {
    const u32 level = u32(lesser(8.0f * distance(x, logit), 255.0f));
    return u64(255u - level) << 56 | u64(rank_of(logit)) << 24 | u64(kMostTokens - 1 - index);
  }

  static BT_FN u64 weight(Logits x, float logit, float least) {
    const float w = math::exp(-distance(x, logit));
    return w >= least ? u64(w * 274877906944.0f) : u64(0);
  }

  // Of the threads' parts, laid end to end, the one that holds unit `rest` (from 0), which becomes the unit
  // within it.
  static BT_FN int pick(Place at, BT_SHARED Shared& shared, Scan<u64> scan, u64 part, BT_LOCAL u64& rest) {
    if (scan.before <= rest && rest - scan.before < part) {
      shared.picked = at.rank;
      shared.rest = rest - scan.before;
    }
    barrier();
    rest = shared.rest;
    return shared.picked;
  }

  // Among the tokens whose key is at least `least`, the least key of the top k, or of the top-p nucleus.
  static BT_FN u64 find_cut(Place at, BT_SHARED Shared& shared, Logits x, u64 least, bool by_weight) {
    u64 prefix = 0, rest = u64(x.p->top_k - 1);
    for (int shift = 56; shift >= 0; shift -= 8) {
      shared.count[at.rank] = shared.low[at.rank] = shared.high[at.rank] = 0;
      barrier();
      for (i64 column = at.rank * kPack; column < x.p->width; column += kThreads * kPack) {
        const Pack logits = load_logits(x, column, x.p->width);
        BT_UNROLL
        for (int i = 0; i < kPack; ++i) {
          const u64 k = key(x, logits.v[i], column + i);
          if (column + i >= x.p->width || k < least || (k ^ prefix) >> shift >= kBins) continue;
          const int bin = kBins - 1 - int(k >> shift & 255);  // the best first
          shared_add(shared.count + bin, 1u);
          if (!by_weight) continue;
          // Metal has no 64-bit atomic sum: add the halves, and carry.
          const u64 w = weight(x, logits.v[i], 0.0f);
          const u32 upper = u32(w >> 32) + u32(shared_add(shared.low + bin, u32(w)) + u32(w) < u32(w));
          if (upper) shared_add(shared.high + bin, upper);
        }
      }
      barrier();
      const u64 part = by_weight ? u64(shared.high[at.rank]) << 32 | shared.low[at.rank] : u64(shared.count[at.rank]);
      const Scan<u64> scan = scan_block<kThreads>(at, shared.slots, part);
      if (by_weight && shift == 56) {
        const u64 needed =
            (scan.total >> 32) * x.p->top_p + (((scan.total & 0xffffffffu) * x.p->top_p + 0xffffffffu) >> 32);
        rest = greater(needed, u64(1)) - 1;
      }
      const int bin = pick(at, shared, scan, part, rest);
      prefix |= u64(kBins - 1 - bin) << shift;
      const bool alone = shared.count[bin] == 1;
      barrier();
      if (alone) break;
    }
    return greater(prefix, least);
  }

  // Narrows a range of indices to one thread's stretch of it at a time.
  static BT_FN i64 draw(Place at, BT_SHARED Shared& shared, Logits x, u64 least, u32 uniform) {
    i64 begin = 0, end = x.p->width;
    u64 rest = 0;
    for (bool first = true; end - begin > 1; first = false) {
      const i64 length = end - begin <= kThreads ? 1 : round_up(ceil_div(end - begin, kThreads), kPack);
      const i64 stop = lesser(end, begin + (at.rank + 1) * length);
      u64 part = 0;
      for (i64 column = begin + at.rank * length; column < stop; column += kPack) {
        const Pack logits = load_logits(x, column, stop);
        BT_UNROLL
        for (int i = 0; i < kPack; ++i) {
          if (column + i < stop && key(x, logits.v[i], column + i) >= least) part += weight(x, logits.v[i], x.p->min_p);
        }
      }
      const Scan<u64> scan = scan_block<kThreads>(at, shared.slots, part);
      if (first) rest = (scan.total >> 24) * uniform + ((scan.total & 0xffffffu) * uniform >> 24);
      begin += pick(at, shared, scan, part, rest) * length;
      end = lesser(end, begin + length);
    }
    return begin;
  }

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* logits,
                        BT_GLOBAL const i64* rng, BT_GLOBAL i64* tokens) {
    Logits x = {&p, logits, offset(p.logits, at.block), 0.0f};
    u64 top = 0;
    for (i64 column = at.rank * kPack; column < p.width; column += kThreads * kPack) {
      const Pack pack = load_logits(x, column, p.width);
      BT_UNROLL
      for (int i = 0; i < kPack; ++i) {
        const u32 rank = rank_of(pack.v[i]);
        if (column + i < p.width) top = greater(top, u64(rank) << 24 | u64(kMostTokens - 1 - column - i));
      }
    }
    top = reduce_block<Max, kThreads>(at, shared.slots, top);
    i64 token = kMostTokens - 1 - i64(top & (kMostTokens - 1));
    x.best = load_logits(x, token, token + 1).v[0];

    if (x.best != x.best) {
      if (at.rank == 0) report(at, "brotensor::sample_logits: logits must not hold NaN, got one in row ", at.block);
    } else if (x.best == -math::infinity()) {
      if (at.rank == 0)
        report(at, "brotensor::sample_logits: logits must have a token above -inf, got none in row ", at.block);
    } else if (p.top_k > 1) {
      u64 least = 0;
      if (p.top_k < p.width) least = find_cut(at, shared, x, least, false);
      if (p.top_p >> 32 == 0) least = find_cut(at, shared, x, least, true);
      token = draw(at, shared, x, least, uniform_bits(u64(rng[0]), u64(rng[p.rng_step]), u64(at.block)));
    }
    if (at.rank == 0) tokens[at.block] = token;
  }
};

BT_KERNEL(Sample)

}  // namespace gpu
}  // namespace bt
