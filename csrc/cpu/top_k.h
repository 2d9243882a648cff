// Selection from a row, without sorting it. NaN is above everything, and of equals the lower index comes first.
#pragma once
#include <algorithm>

#include "cpu/lanes.h"
#include "cpu/rows.h"

namespace bt::cpu::BT_ISA {

template <typename A>
struct Ranked {
  A value;
  i64 index;
};

inline constexpr auto ranks_before = [](const auto& a, const auto& b) {
  if (a.value != a.value || b.value != b.value) return a.value != a.value && (b.value == b.value || a.index < b.index);
  return a.value > b.value || (a.value == b.value && a.index < b.index);
};

// The first index from i on whose value is not at most the bound, or n.
template <typename A>
BT_FN i64 next_above(const A* x, i64 i, i64 n, A bound) {
  if constexpr (std::is_same_v<A, float>) {
    constexpr int kWidth = kLanes<A>;
    constexpr u32 kAll = (1u << kWidth) - 1;
    const auto below = [=](i64 at) BT_INLINE { return lanes_at_least(Vec<A>(bound), load(x + at)); };
    while (i + 4 * kWidth <= n &&
           (below(i) & below(i + kWidth) & below(i + 2 * kWidth) & below(i + 3 * kWidth)) == kAll)
      i += 4 * kWidth;
    for (; i + kWidth <= n; i += kWidth) {
      if (const u32 hits = below(i) ^ kAll) return i + __builtin_ctz(hits);
    }
  }
  while (i < n && x[i] <= bound) ++i;
  return i;
}

// How many places select_top_k() needs.
BT_FN i64 top_k_capacity(i64 n, i64 k) { return min(n, 2 * k + 32); }

// Leaves the k largest, for k of at least 1, at the start of `best`, in no order. Values that do not beat the k-th
// largest so far are skipped a vector at a time.
template <typename A>
inline void select_top_k(const A* x, i64 n, i64 k, Ranked<A>* best) {
  const i64 capacity = top_k_capacity(n, k);
  i64 count_kept = 0, i = 0;
  for (; i < capacity; ++i) best[count_kept++] = {x[i], i};
  while (true) {
    std::nth_element(best, best + k - 1, best + count_kept, ranks_before);
    const A bound = best[k - 1].value;
    for (count_kept = k; count_kept < capacity && bound == bound && (i = next_above(x, i, n, bound)) < n; ++i)
      best[count_kept++] = {x[i], i};
    if (count_kept == k) return;
  }
}

// The index of the largest value of a row that is not empty. Only the block that holds it is read a second time.
template <typename A>
inline i64 argmax(const A* x, i64 n) {
  constexpr i64 kBlock = 2048;
  Ranked<A> best = {-kInfinity<A>, 0};
  for (i64 first = 0; first < n && best.value == best.value; first += kBlock) {
    const A top = reduce_row<Max, A>(min(kBlock, n - first),
                                     [=](i64 i, auto count) BT_INLINE { return load(x + first + i, count); });
    if (!(top <= best.value)) best = {top, first};
  }
  if (best.value == -kInfinity<A>) return 0;
  const i64 found =
      next_above(x, best.index, n, best.value == best.value ? std::nextafter(best.value, -kInfinity<A>) : kInfinity<A>);
  // While subnormals are flushed, the number below 0 equals 0, and nothing is above it.
  return found < n ? found : std::find(x + best.index, x + n, best.value) - x;
}

}  // namespace bt::cpu::BT_ISA
