#include "ops/indexing/top_k.h"

#include <bit>

#include "common/convert.h"
#include "cpu/block.h"
#include "cpu/lanes.h"
#include "cpu/threads.h"
#include "cpu/top_k.h"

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
bool rank_few(const float* x, i64 n, i64 k, i64* best) {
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

  i64 places[kFew], ranked[kFew];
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
    const float value = stored_to(float(), x[i * step]) + 0.0f;  // which makes the zeros one
    const u32 bits = math::bits_of(value), flips = u32(int(bits) >> 31) | 0x80000000;
    keys[i] = u64(value == value ? bits ^ flips : ~u32(0)) << 32 | ~u32(i);
  }
  if (k > kFew / 2) {
    std::nth_element(keys, keys + k - 1, keys + n, std::greater());
    std::sort(keys, keys + k, std::greater());
    for (i64 i = 0; i < k; ++i) places[i] = ~u32(keys[i]);
    return;
  }
  // Below the last one found, the difference is least for the next; at or above it, it wraps around.
  u64 last = 0;
  for (i64 i = 0; i < k; ++i) {
    u64 gap = ~u64(0);
    for (i64 j = 0; j < n; ++j) gap = lesser(gap, last - 1 - keys[j]);
    last -= gap + 1;
    places[i] = ~u32(last);
  }
}

template <typename A>
void rank_row(const A* x, i64 n, i64 k, Ranked<A>* best, i64* places) {
  if (k == 1) return void(places[0] = first_best(x, n));
  if constexpr (std::is_same_v<A, float>) {
    if (rank_few(x, n, k, places)) return;
  }
  keep_best(x, n, k, best);
  std::sort(best, best + k, ranks_before);
  for (i64 i = 0; i < k; ++i) places[i] = best[i].index;
}

}  // namespace

void best_of_rows(const BestParams& p, const void* xs, void* values, i64* indices) {
  with_storage_type(p.x.dtype, [&]<typename T>(T) {
    using A = Acc<T>;
    parallel_for(p.rows, p.width + 32 * p.k, [&](i64 begin, i64 end) {
      const i64 n = p.width, k = p.k, step = p.x.step;
      const bool by_keys = std::is_same_v<A, float> && suits_keys(n, k);
      const Scratch<u64> keys(by_keys ? n : 0);
      const Scratch<A> spare(by_keys ? 0 : round_up(n, kLanes<A>));
      const Scratch<Ranked<A>> best(by_keys ? 0 : room_for_best(n, k));
      for (i64 row = begin; row < end; ++row) {
        const T* stored = static_cast<const T*>(xs) + offset(p.x, row);
        i64* const places = indices + row * k;
        by_keys ? rank_keys(stored, step, n, k, keys, places)
                : rank_row<A>(read_row<A>(stored, p.x.dtype, step, n, spare), n, k, best, places);
        for (i64 i = 0; p.with_values && i < k; ++i) static_cast<T*>(values)[row * k + i] = stored[places[i] * step];
      }
    });
  });
}

}  // namespace bt::cpu::BT_ISA
