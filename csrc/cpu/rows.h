// The row reducer. The order of its additions depends on the row's length alone, so a result has the same
// bits on every run and thread count.
#pragma once
#include "cpu/lanes.h"

namespace bt::cpu::BT_ISA {

struct Sum {
  template <typename A>
  static BT_FN A identity() {
    return 0;
  }
  template <typename A>
  static BT_FN Vec<A> combine(Vec<A> a, Vec<A> b) {
    return a + b;
  }
  template <typename A>
  static BT_FN A finish(Vec<A> v) {
    return sum_lanes(v);
  }
};

// NaN wins.
struct Max {
  template <typename A>
  static BT_FN A identity() {
    return -kInfinity<A>;
  }
  template <typename A>
  static BT_FN Vec<A> combine(Vec<A> a, Vec<A> b) {
    return at::vec::maximum(a, b);
  }
  template <typename A>
  static BT_FN A finish(Vec<A> v) {
    return fold_lanes(v, [](A a, A b) { return a != a || a > b ? a : b; });
  }
};

// Combines term(i, count) over [0, n), with `count` as in for_lanes. A term may also store.
template <typename Reduction, typename A, typename Term>
BT_FN A reduce_row(i64 n, Term&& term) {
  // Four accumulators hide the latency. They restart for each block of 256 vectors, which keeps a long sum accurate.
  constexpr i64 lanes = kLanes<A>, kBlock = 256 * lanes;
  const Vec<A> identity(Reduction::template identity<A>());
  Vec<A> total = identity;
  i64 i = 0;
  while (i + 4 * lanes <= n) {
    Vec<A> chain[4] = {identity, identity, identity, identity};
    for (const i64 end = min(n, i + kBlock); i + 4 * lanes <= end; i += 4 * lanes) {
      BT_UNROLLED
      for (int j = 0; j < 4; ++j) chain[j] = Reduction::combine(chain[j], term(i + j * lanes, Full{}));
    }
    const Vec<A> low = Reduction::combine(chain[0], chain[1]), high = Reduction::combine(chain[2], chain[3]);
    total = Reduction::combine(total, Reduction::combine(low, high));
  }
  for (; i + lanes <= n; i += lanes) total = Reduction::combine(total, term(i, Full{}));
  if (i < n) total = Reduction::combine(total, Vec<A>::set(identity, term(i, int(n - i)), n - i));
  return Reduction::finish(total);
}

}  // namespace bt::cpu::BT_ISA
