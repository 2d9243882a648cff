#include "ops/rows/best.h"

#include <bit>

#include "cpu/best.h"
#include "cpu/block.h"
#include "cpu/threads.h"
#include "cpu/vec_math.h"

namespace bt::cpu::BT_ISA {
namespace {

// A bit of a word for each.
constexpr int kFew = 32;

template <typename Test>
BT_FN u32 bits_where(const float* few, Test test) {
  u32 bits = 0;
  BT_UNROLLED
  for (int i = 0; i < kFew; i += kLanes<float>) bits |= test(load(few + i)) << i;
  return bits;
}

BT_FN u32 at_least(const float* few, float bound) {
  return bits_where(few, [=](Vec<float> v) BT_INLINE { return lanes_at_least(v, Vec<float>(bound)); });
}

BT_FN u32 at_most(const float* few, float bound) {
  return bits_where(few, [=](Vec<float> v) BT_INLINE { return lanes_at_least(Vec<float>(bound), v); });
}

// A few of a short row in order, as in routing to experts, with hardly a branch. Of kFew interleaved groups, the k-th
// best peak is a bound that few values reach, and counting ranks those. Returns false for a NaN, or too many ties.
bool rank_few(const float* x, i64 n, i64 k, Ranked<float>* best) {
  if (k > kFew / 2 || n > 64 * kFew) return false;
  alignas(64) float rest[kFew], peaks[kFew], values[kFew];
  for (float* few : {rest, peaks, values}) fill(few, kFew, -kInfinity<float>);
  const i64 whole = n / kFew * kFew;
  std::copy(x + whole, x + n, rest);
  const auto group = [&](i64 first) { return first < whole ? x + first : rest; };
  for (i64 first = 0; first < n; first += kFew) {
    const float* few = group(first);
    if (~at_least(few, -kInfinity<float>)) return false;
    for (int i = 0; i < kFew; i += kLanes<float>) store(peaks + i, larger(load(peaks + i), load(few + i)));
  }

  alignas(64) float reached[kFew];
  for (int i = 0; i < kFew; i += kLanes<float>) {
    using V = Vec<float>;
    const V own = load(peaks + i);
    V counts[2] = {V(0), V(0)};
    BT_UNROLLED
    for (int j = 0; j < kFew; ++j) counts[j % 2] = counts[j % 2] + ((V(peaks[j]) >= own) & V(1));
    store(reached + i, math::select(counts[0] + counts[1] >= V(float(k)), own, V(-kInfinity<float>)));
  }
  const float bound =
      reduce_row<Max, float>(kFew, [&](i64 i, auto count) BT_INLINE { return load(reached + i, count); });

  i64 places[kFew];
  int count = 0;
  for (i64 first = 0; first < n; first += kFew) {
    for (u32 hits = at_least(group(first), bound) & ~u32(0) >> greater<i64>(first + kFew - n, 0); hits;
         hits &= hits - 1) {
      if (count == kFew) return false;
      places[count] = first + std::countr_zero(hits);
      values[count] = x[places[count]];
      ++count;
    }
  }
  for (int i = 0; i < count; ++i) {
    const u32 ahead = ~at_most(values, values[i]) | (at_least(values, values[i]) & ((1u << i) - 1));
    best[std::popcount(ahead)].index = places[i];
  }
  return true;
}

bool rank_few(const double*, i64, i64, Ranked<double>*) { return false; }

}  // namespace

void best_of_rows(const BestParams& p, const void* xs, void* values, i64* indices) {
  with_storage_type(p.x.dtype, [&]<typename T>(T) {
    using A = Acc<T>;
    parallel_for(p.rows, p.width + 32 * p.k, [&](i64 begin, i64 end) {
      const Scratch<A> spare(round_up(p.width, kLanes<A>));
      const Scratch<Ranked<A>> best(room_for_best(p.width, p.k));
      for (i64 row = begin; row < end; ++row) {
        const T* stored = static_cast<const T*>(xs) + offset(p.x, row);
        const A* x = read_row<A>(stored, p.x.dtype, p.x.step, p.width, spare);
        if (p.k == 1) {
          best[0].index = first_best(x, p.width);
        } else if (!rank_few(x, p.width, p.k, best.get())) {
          keep_best<A>(x, p.width, p.k, best);
          std::sort(best + 0, best + p.k, ranks_before);
        }
        for (i64 i = 0; i < p.k; ++i) {
          indices[row * p.k + i] = best[i].index;
          if (p.with_values) static_cast<T*>(values)[row * p.k + i] = stored[best[i].index * p.x.step];
        }
      }
    });
  });
}

}  // namespace bt::cpu::BT_ISA
