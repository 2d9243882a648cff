#include "ops/indexing/top_k.h"

#include <bit>

#include "common/convert.h"
#include "cpu/block.h"
#include "cpu/lanes.h"
#include "cpu/threads.h"
#include "cpu/top_k.h"

namespace bt::cpu::BT_ISA {
namespace {

// The size of a small set of values, each of which has one bit of a 32-bit mask.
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

// The top k of a short row in order, for a small k, as in routing to experts, with hardly a branch. The row is dealt
// into kFew groups. The k-th largest of their maxima is a bound that few values reach, and those are ranked by
// counting. Returns false for a NaN, or too many ties.
bool rank_few(const float* x, i64 n, i64 k, i64* best) {
  if (k > kFew / 2 || n > 64 * kFew) return false;
  alignas(64) float rest[kFew], maxima[kFew], values[kFew];
  for (float* few : {rest, maxima, values}) fill(few, kFew, -kInfinity<float>);
  const i64 whole = n / kFew * kFew;
  std::copy(x + whole, x + n, rest);
  const auto group = [&](i64 first) { return first < whole ? x + first : rest; };
  for (i64 first = 0; first < n; first += kFew) {
    const float* few = group(first);
    if (~at_least(few, -kInfinity<float>)) return false;
    for (int i = 0; i < kFew; i += kLanes<float>) store(maxima + i, max_per_lane(load(maxima + i), load(few + i)));
  }

  alignas(64) float reached[kFew];
  for (int i = 0; i < kFew; i += kLanes<float>) {
    using V = Vec<float>;
    const V own = load(maxima + i);
    V counts[2] = {V(0), V(0)};
    BT_UNROLLED
    for (int j = 0; j < kFew; ++j) counts[j % 2] = counts[j % 2] + ((V(maxima[j]) >= own) & V(1));
    store(reached + i, math::select(counts[0] + counts[1] >= V(float(k)), own, V(-kInfinity<float>)));
  }
  const float bound =
      reduce_row<Max, float>(kFew, [&](i64 i, auto count) BT_INLINE { return load(reached + i, count); });

  i64 places[kFew], ranked[kFew];
  int count = 0;
  for (i64 first = 0; first < n; first += kFew) {
    for (u32 hits = at_least(group(first), bound) & ~u32(0) >> max<i64>(first + kFew - n, 0); hits; hits &= hits - 1) {
      if (count == kFew) return false;
      places[count] = first + std::countr_zero(hits);
      values[count] = x[places[count]];
      ++count;
    }
  }
  for (int i = 0; i < count; ++i) {
    const u32 ahead = ~at_most(values, values[i]) | (at_least(values, values[i]) & ((1u << i) - 1));
    ranked[std::popcount(ahead)] = places[i];
  }
  std::copy_n(ranked, k, best);
  return true;
}

// Where a row is very short, or much of it is wanted, the best are found among integers that sort as ranks_before does.
bool suits_keys(i64 n, i64 k) { return n * (k + 1) <= 128 || (k > kFew / 2 && 8 * k >= n && n <= UINT32_MAX); }

template <typename T>
void rank_keys(const T* x, i64 step, i64 n, i64 k, u64* keys, i64* places) {
  for (i64 i = 0; i < n; ++i) {
    const float value = from_storage(float(), x[i * step]) + 0.0f;  // which makes the zeros one
    const u32 bits = math::bits_of(value), flips = u32(int(bits) >> 31) | 0x80000000;
    keys[i] = u64(value == value ? bits ^ flips : ~u32(0)) << 32 | ~u32(i);
  }
  if (k > kFew / 2) {
    std::nth_element(keys, keys + k - 1, keys + n, std::greater());
    std::sort(keys, keys + k, std::greater());
    for (i64 i = 0; i < k; ++i) places[i] = ~u32(keys[i]);
    return;
  }
  // last - 1 - key is smallest for the next key below `last`. For keys at or above it, it wraps around to a large
  // number.
  u64 last = 0;
  for (i64 i = 0; i < k; ++i) {
    u64 gap = ~u64(0);
    for (i64 j = 0; j < n; ++j) gap = min(gap, last - 1 - keys[j]);
    last -= gap + 1;
    places[i] = ~u32(last);
  }
}

template <typename A>
void rank_row(const A* x, i64 n, i64 k, Ranked<A>* best, i64* places) {
  if (k == 1) {
    places[0] = argmax(x, n);
    return;
  }
  if constexpr (std::is_same_v<A, float>) {
    if (rank_few(x, n, k, places)) return;
  }
  select_top_k(x, n, k, best);
  std::sort(best, best + k, ranks_before);
  for (i64 i = 0; i < k; ++i) places[i] = best[i].index;
}

}  // namespace

void top_k(const TopKParams& p, const void* xs, void* values, i64* indices) {
  with_storage_type(p.x.dtype, [&]<typename T>(T) {
    using A = Acc<T>;
    parallel_for(p.rows, p.width + 32 * p.k, [&](i64 begin, i64 end) {
      const i64 n = p.width, k = p.k, step = p.x.step;
      const bool by_keys = std::is_same_v<A, float> && suits_keys(n, k);
      const Scratch<u64> keys(by_keys ? n : 0);
      const Scratch<A> staging(by_keys ? 0 : round_up(n, kLanes<A>));
      const Scratch<Ranked<A>> best(by_keys ? 0 : top_k_capacity(n, k));
      for (i64 row = begin; row < end; ++row) {
        const T* stored = static_cast<const T*>(xs) + offset(p.x, row);
        i64* const places = indices + row * k;
        if (by_keys) {
          rank_keys(stored, step, n, k, keys, places);
        } else {
          rank_row<A>(read_row<A>(stored, p.x.dtype, step, n, staging), n, k, best, places);
        }
        for (i64 i = 0; p.with_values && i < k; ++i) static_cast<T*>(values)[row * k + i] = stored[places[i] * step];
      }
    });
  });
}

}  // namespace bt::cpu::BT_ISA
