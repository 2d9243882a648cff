// The steps of sampling on a GPU, each by one block over a range of a row, with no sort. Top-k and top-p each come to a
// smallest key to keep, which a radix select finds a byte at a time. Weights are integers, in units of 2^-38, so that
// their sums do not depend on the order of the atomics.
#pragma once
#include "common/philox.h"
#include "gpu/collectives.h"
#include "gpu/memory.h"
#include "ops/random/sampling.h"

namespace bt {
namespace gpu {

// A thread has a bin of the histogram. The first byte of a key is at kFirstShift.
BT_CONST int kSampleThreads = 256, kFirstShift = 56;

struct SampleShared {
  u64 slots[kSampleThreads / kWarp];
  u64 rest;
  u32 count[kSampleThreads], low[kSampleThreads], high[kSampleThreads];
  int picked;
};

// The tokens from begin to end of one row, whose largest logit is `best`.
struct Logits {
  BT_CONSTANT SampleParams* p;
  BT_GLOBAL const void* data;
  i64 row, begin, end;
  float best;
};

BT_FN Pack load_logits(Logits x, i64 column, i64 end) {
  return load(x.data, span(x.p->logits, offset(x.p->logits, x.row), column, end));
}

BT_FN float distance_to_best(Logits x, float logit) {
  return logit == x.best ? 0.0f : (x.best - logit) * x.p->inverse_temperature;
}

// Larger for a better token.
BT_FN u64 order_of(float logit, i64 token) { return u64(sortable_bits(logit)) << 24 | u64(kMaxTokens - 1 - token); }
BT_FN i64 token_of(u64 order) { return kMaxTokens - 1 - i64(order & (kMaxTokens - 1)); }

// The first byte, the distance in eighths of a nat, adds nothing to the order: it spreads the first histogram, where a
// float's own first byte would have every atomic collide.
BT_FN u64 token_key(Logits x, float logit, i64 token) {
  const u32 level = u32(min(8.0f * distance_to_best(x, logit), 255.0f));
  return u64(255u - level) << kFirstShift | order_of(logit, token);
}

BT_FN u64 token_weight(Logits x, float logit, float min_weight) {
  const float w = math::exp(-distance_to_best(x, logit));
  return w >= min_weight ? u64(w * 274877906944.0f) : u64(0);
}

// The order_of() the best token.
BT_FN u64 find_best(Place at, BT_SHARED SampleShared& shared, Logits x) {
  u64 top = 0;
  for (i64 column = x.begin + at.rank * kPack; column < x.end; column += kSampleThreads * kPack) {
    const Pack logits = load_logits(x, column, x.end);
    BT_UNROLL
    for (int i = 0; i < kPack; ++i) {
      if (column + i < x.end) top = max(top, order_of(logits.v[i], column + i));
    }
  }
  return reduce_block<Max, kSampleThreads>(at, shared.slots, top);
}

BT_FN bool has_a_token(Logits x) { return x.best > -math::infinity(); }

BT_FN void report_no_token(Place at, Logits x) {
  if (at.rank != 0) return;
  if (x.best != x.best) {
    report(at, "brotensor::sample_logits: logits must not hold NaN, got one in row ", x.row);
  } else {
    report(at, "brotensor::sample_logits: logits must have a token above -inf, got none in row ", x.row);
  }
}

// With the threads' amounts laid end to end, returns the thread whose amount holds position `rest` (from 0). `rest`
// becomes the position within that amount.
BT_FN int pick_thread(Place at, BT_SHARED SampleShared& shared, Scan<u64> scan, u64 amount, BT_LOCAL u64& rest) {
  if (scan.before <= rest && rest - scan.before < amount) {
    shared.picked = at.rank;
    shared.rest = rest - scan.before;
  }
  barrier();
  rest = shared.rest;
  return shared.picked;
}

// The state of a radix select for the last token that a filter keeps. Its key starts with `prefix`. Among the keys that
// do, best first, it is at position `rest` of the count or the weight. Earlier filters have kept the keys from
// `min_key` up.
struct Cut {
  u64 min_key, prefix, rest;
};

// This thread's bin, the best first, of the keys that start as the cut's, by their byte at `shift`.
BT_FN u64 histogram(Place at, BT_SHARED SampleShared& shared, Logits x, Cut cut, int shift, bool by_weight) {
  shared.count[at.rank] = shared.low[at.rank] = shared.high[at.rank] = 0;
  barrier();
  for (i64 column = x.begin + at.rank * kPack; column < x.end; column += kSampleThreads * kPack) {
    const Pack logits = load_logits(x, column, x.end);
    BT_UNROLL
    for (int i = 0; i < kPack; ++i) {
      const u64 key = token_key(x, logits.v[i], column + i);
      if (column + i >= x.end || key < cut.min_key || (key ^ cut.prefix) >> shift >= kSampleThreads) continue;
      const int bin = kSampleThreads - 1 - int(key >> shift & 255);
      shared_add(shared.count + bin, 1u);
      if (!by_weight) continue;
      // Metal has no 64-bit atomic sum: add the halves, and carry.
      const u64 w = token_weight(x, logits.v[i], 0.0f);
      const u32 upper = u32(w >> 32) + u32(shared_add(shared.low + bin, u32(w)) + u32(w) < u32(w));
      if (upper) shared_add(shared.high + bin, upper);
    }
  }
  barrier();
  return by_weight ? u64(shared.high[at.rank]) << 32 | shared.low[at.rank] : u64(shared.count[at.rank]);
}

// Given the whole row's histogram, adds the byte at `shift` to the cut's prefix, and returns its bin.
BT_FN int narrow_cut(Place at, BT_SHARED SampleShared& shared, BT_CONSTANT SampleParams& p, BT_LOCAL Cut& cut,
                     int shift, bool by_weight, u64 amount) {
  const Scan<u64> scan = scan_block<kSampleThreads>(at, shared.slots, amount);
  if (shift == kFirstShift) {
    const u64 nucleus = (scan.total >> 32) * p.top_p + (((scan.total & 0xffffffffu) * p.top_p + 0xffffffffu) >> 32);
    cut.rest = (by_weight ? max(nucleus, u64(1)) : u64(p.top_k)) - 1;
  }
  const int bin = pick_thread(at, shared, scan, amount, cut.rest);
  cut.prefix |= u64(kSampleThreads - 1 - bin) << shift;
  return bin;
}

// Where the next filter starts.
BT_FN Cut after_cut(Cut cut) { return {max(cut.prefix, cut.min_key), 0, 0}; }

// The weight of the tokens that survive, in this thread's stretch of the range, where each has `length`.
BT_FN u64 weight_of_range(Place at, Logits x, u64 min_key, i64 length) {
  const i64 stop = min(x.end, x.begin + (at.rank + 1) * length);
  u64 sum = 0;
  for (i64 column = x.begin + at.rank * length; column < stop; column += kPack) {
    const Pack logits = load_logits(x, column, stop);
    BT_UNROLL
    for (int i = 0; i < kPack; ++i) {
      if (column + i < stop && token_key(x, logits.v[i], column + i) >= min_key)
        sum += token_weight(x, logits.v[i], x.p->min_p);
    }
  }
  return sum;
}

BT_FN i64 range_length(Logits x) {
  return x.end - x.begin <= kSampleThreads ? 1 : round_up(ceil_div(x.end - x.begin, kSampleThreads), kPack);
}

// Draws a survivor. Each thread gives the weight of its stretch of the row, and the range narrows to one stretch at a
// time.
BT_FN i64 draw_token(Place at, BT_SHARED SampleShared& shared, Logits x, u64 min_key, BT_GLOBAL const i64* rng,
                     i64 length, u64 amount) {
  const u32 uniform = uniform_bits(u64(rng[0]), u64(rng[x.p->rng_step]), u64(x.row));
  Scan<u64> scan = scan_block<kSampleThreads>(at, shared.slots, amount);
  u64 rest = (scan.total >> 24) * uniform + ((scan.total & 0xffffffu) * uniform >> 24);
  while (true) {
    x.begin += pick_thread(at, shared, scan, amount, rest) * length;
    x.end = min(x.end, x.begin + length);
    if (x.end - x.begin == 1) return x.begin;
    length = range_length(x);
    amount = weight_of_range(at, x, min_key, length);
    scan = scan_block<kSampleThreads>(at, shared.slots, amount);
  }
}

}  // namespace gpu
}  // namespace bt
