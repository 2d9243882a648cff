#pragma once
#include "cpu/threads.h"
#include "cpu/vec.h"

namespace bt::cpu::BT_ISA {

// A weighted sum of several runs of consecutive elements. All are in one buffer, which is not read past `end`.
template <typename T>
class WeightedSum {
 public:
  using A = Acc<T>;

  WeightedSum(i64 max_terms, const T* end) : terms_(max_terms), end_(end) {}

  BT_FN void clear() { count_ = 0; }
  // In rising order of offset.
  BT_FN void add(i64 offset, A weight) { terms_[count_++] = {offset, weight}; }

  // to[i] = the sum of weight from[offset + i], for i up to n rounded up to a whole vector.
  BT_FN void run(const T* from, i64 n, A* to) const {
    const Term *first = terms_, *last = first + count_;
    if (first == last) return fill<A>(to, round_up(n, kLanes<A>), 0);
    const auto sum = [=]<int kVectors>(i64 i, auto count) BT_INLINE {
      Vec<A> sums[kVectors];
      BT_UNROLLED
      for (int v = 0; v < kVectors; ++v)
        sums[v] = Vec<A>(first->weight) * load(from + first->offset + i + v * kLanes<A>, count);
      for (const Term* term = first + 1; term < last; ++term) {
        BT_UNROLLED
        for (int v = 0; v < kVectors; ++v)
          sums[v] = at::vec::fmadd(Vec<A>(term->weight), load(from + term->offset + i + v * kLanes<A>, count), sums[v]);
      }
      BT_UNROLLED
      for (int v = 0; v < kVectors; ++v) store(to + i + v * kLanes<A>, sums[v]);
    };
    constexpr int kMax = kRegisters >= 16 ? 8 : 4;
    const i64 whole = end_ - from - last[-1].offset >= round_up(n, kLanes<A>) ? round_up(n, kLanes<A>) : n;
    i64 i = 0;
    for (; i + kMax * kLanes<A> <= whole; i += kMax * kLanes<A>) sum.template operator()<kMax>(i, Full{});
    for (; i + 2 * kLanes<A> <= whole; i += 2 * kLanes<A>) sum.template operator()<2>(i, Full{});
    for (; i + kLanes<A> <= whole; i += kLanes<A>) sum.template operator()<1>(i, Full{});
    if (i < n) sum.template operator()<1>(i, int(n - i));
  }

 private:
  struct Term {
    i64 offset;
    A weight;
  };

  const Scratch<Term> terms_;
  const T* const end_;
  i64 count_ = 0;
};

}  // namespace bt::cpu::BT_ISA
