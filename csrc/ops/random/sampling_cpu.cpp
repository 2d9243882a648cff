// No step sorts the vocabulary: each is a pass or two over it.
#include "ops/random/sampling.h"

#include <algorithm>

#include "common/philox.h"
#include "cpu/block.h"
#include "cpu/lanes.h"
#include "cpu/rows.h"
#include "cpu/threads.h"
#include "cpu/top_k.h"

namespace bt::cpu::BT_ISA {
namespace {

using V = Vec<float>;
constexpr int kWidth = kLanes<float>;

using Token = Ranked<float>;

// Calls visit(i) for each i below n whose lane is set in lanes(first of its vector, count).
template <typename Lanes, typename Visit>
BT_FN void for_each_hit(i64 n, Lanes&& lanes, Visit&& visit) {
  for_lanes<float>(n, [&](i64 first, auto count) BT_INLINE {
    for (u32 hits = lanes(first, count); hits; hits &= hits - 1) {
      if (const i64 i = first + __builtin_ctz(hits); i < n) visit(int(i));
    }
  });
}

// The weights of some logits, and how far below the best each lies, in 64ths of a nat.
struct Weights {
  static constexpr int kLevels = 2048;

  const float* logits;
  i64 n;
  float* weight;
  float* level;

  void compute(float best, float inverse_temperature) const {
    for_lanes<float>(n, [*this, best, inverse_temperature](i64 i, auto count) BT_INLINE {
      const V x = load(logits + i, count);
      // The best may be infinite.
      const V exponent = math::select(x == V(best), V(0), (x - V(best)) * V(inverse_temperature));
      store(weight + i, math::exp_of_negative(exponent));
      store(level + i, at::vec::clamp_max(exponent * V(-64.0f), V(kLevels - 1)));
    });
  }

  // Top-p. Returns the smallest logit of the shortest prefix whose share of the weight reaches p. Later tokens that tie
  // with it lose their weight.
  float nucleus(double p) const {
    double mass[kLevels] = {}, total = 0;
    for (i64 i = 0; i < n; ++i) mass[int(level[i])] += weight[i];
    for (const double part : mass) total += part;
    double lacking = p * total;
    int edge = 0, last_used = 0;
    for (; edge < kLevels && mass[edge] < lacking; lacking -= mass[edge++]) {
      if (mass[edge] > 0) last_used = edge;
    }
    if (edge == kLevels) lacking = mass[edge = last_used];  // rounding left a little over

    // Only the level on the edge needs ordering, and halving it finds the cut without a sort.
    const Scratch<Token> scratch(n);
    Token *low = scratch, *end = scratch;
    for_each_hit(
        n,
        [&](i64 i, auto) BT_INLINE {
          return lanes_at_least(load(level + i), V(float(edge))) & ~lanes_at_least(load(level + i), V(float(edge + 1)));
        },
        [&](int i) { *end++ = {logits[i], i}; });
    for (Token* high = end; high - low > 1;) {
      Token* middle = low + (high - low) / 2;
      std::nth_element(low, middle, high, ranks_before);
      double upper = 0;
      for (const Token* token = low; token < middle; ++token) upper += weight[token->index];
      if (upper >= lacking) {
        high = middle;
      } else {
        lacking -= upper;
        low = middle;
      }
    }
    for (const Token* token = low + 1; token < end; ++token) weight[token->index] = 0;
    return low->value;
  }

  // Draws a token from those with at least this logit and this weight.
  i64 draw(float min_logit, float min_weight, double uniform) const {
    constexpr i64 kBlock = 256;
    const i64 blocks = ceil_div(n, kBlock);
    const Scratch<double> sums(blocks);
    double total = 0;
    for (i64 s = 0; s < blocks; ++s) {
      const float* x = logits + s * kBlock;
      float* w = weight + s * kBlock;
      total += sums[s] = reduce_row<Sum, float>(min(kBlock, n - s * kBlock), [=](i64 i, auto count) BT_INLINE {
        const V kept = load(w + i) & (load(x + i, count) >= V(min_logit)) & (load(w + i) >= V(min_weight));
        store(w + i, kept);
        return kept;
      });
    }
    // Whatever the rounding, this ends on a token that has weight.
    double rest = uniform * total;
    const auto pick = [&rest](const auto* parts, i64 count) {
      i64 last = 0;
      for (i64 i = 0; i < count; rest -= parts[i++]) {
        if (parts[i] > rest) return i;
        if (parts[i] > 0) last = i;
      }
      rest = kInfinity<double>;
      return last;
    };
    const i64 first = pick(sums.get(), blocks) * kBlock;
    return first + pick(weight + first, min(kBlock, n - first));
  }
};

i64 draw_from(const SampleParams& p, const float* logits, i64 n, float best, double uniform) {
  const Scratch<float> weight(round_up(n, kWidth)), level(round_up(n, kWidth));
  const Weights weights = {logits, n, weight, level};
  weights.compute(best, p.inverse_temperature);
  const float min_logit = p.top_p >> 32 ? -kInfinity<float> : weights.nucleus(double(p.top_p) * 0x1p-32);
  return weights.draw(min_logit, p.min_p, uniform);
}

i64 sample_row(const SampleParams& p, const float* logits, double uniform) {
  const i64 top = argmax(logits, p.width);
  const float best = logits[top];
  if (best != best) return kRowHasNaN;
  if (best == -kInfinity<float>) return kRowHasNoToken;
  if (p.top_k == 1) return top;
  if (p.top_k == p.width) return draw_from(p, logits, p.width, best, uniform);

  const Scratch<Token> survivors(top_k_capacity(p.width, p.top_k));
  const Scratch<float> their_logits(p.top_k);
  select_top_k<float>(logits, p.width, p.top_k, survivors);
  std::sort(survivors + 0, survivors + p.top_k, [](Token a, Token b) { return a.index < b.index; });
  for (i64 i = 0; i < p.top_k; ++i) their_logits[i] = survivors[i].value;
  return survivors[draw_from(p, their_logits, p.top_k, best, uniform)].index;
}

}  // namespace

void sample(const SampleParams& p, const void* logits, const i64* rng, i64* tokens) {
  parallel_for(p.rows, p.width, [&](i64 begin, i64 end) {
    const Scratch<float> staging(round_up(p.width, kWidth));
    for (i64 row = begin; row < end; ++row) {
      const void* data = advance(logits, p.logits.dtype, offset(p.logits, row));
      const double uniform = uniform_bits(rng[0], rng[p.rng_step], row) * 0x1p-24;
      tokens[row] = sample_row(p, read_row<float>(data, p.logits.dtype, p.logits.step, p.width, staging), uniform);
    }
  });
}

}  // namespace bt::cpu::BT_ISA
