// The CPU reduction engine's loops, which reduction_cpu.cpp drives. The order of their sums depends on a slice's length
// alone.
#pragma once
#include "cpu/lanes.h"
#include "cpu/modes.h"
#include "cpu/pairs.h"
#include "cpu/reduction_loops.h"
#include "cpu/threads.h"

namespace bt::cpu::BT_ISA {

// Calls body(integral_constant<i>) for each i below kCount.
template <int kCount, typename Body>
BT_FN void unroll(Body&& body) {
  [&]<int... kEach>(std::integer_sequence<int, kEach...>)
      BT_INLINE { (body(std::integral_constant<int, kEach>{}), ...); }(std::make_integer_sequence<int, kCount>{});
}

// A plain sum of one input, whose speed is set by the latency of its additions.
template <typename Functor>
inline constexpr bool kOnlySums =
    Passes<Functor>::kInputs == 1 && Passes<Functor>::kPasses == 1 && Passes<Functor>::kOutputs == 0;

// One row of a tile.
template <typename Functor, typename T, typename A = Acc<T>>
struct TileRow {
  const T* from[Passes<Functor>::kInputs];
  T* to[Passes<Functor>::kOutputs + 1];
  Vec<A> broadcast[Passes<Functor>::kInputs];
  bool uniform[Passes<Functor>::kInputs];

  BT_FN TileRow(const ReductionTile& tile, i64 row) {
    unroll<Passes<Functor>::kInputs>([&](auto k) BT_INLINE {
      from[k] = static_cast<const T*>(tile.in[k]) + row * tile.in_pitch[k];
      uniform[k] = Passes<Functor>::kInputs > 1 && tile.uniform[k];
      broadcast[k] = Vec<A>(uniform[k] ? static_cast<const A*>(tile.in[k])[row * tile.in_pitch[k]] : A(0));
    });
    unroll<Passes<Functor>::kOutputs>(
        [&](auto k) BT_INLINE { to[k] = static_cast<T*>(tile.out[k]) + row * tile.out_pitch[k]; });
  }

  template <typename Count>
  BT_FN void run_element(int pass, const Slice<Vec<A>>& slice, Element<Vec<A>>& e, const Arguments<Vec<A>>& args, i64 i,
                         Count count) const {
    unroll<Passes<Functor>::kInputs>([&](auto k)
                                         BT_INLINE { e.in[k] = uniform[k] ? broadcast[k] : load(from[k] + i, count); });
    Passes<Functor>::each_element(pass, slice, e, args);
    if (pass + 1 == Passes<Functor>::kPasses)
      unroll<Passes<Functor>::kOutputs>([&](auto k) BT_INLINE { store(to[k] + i, e.out[k], count); });
  }

  // For a functor that only maps elements: does what whole pairs of vectors there are, and returns how much that is.
  BT_FN i64 map_pairs(const Slice<Vec<A>>& slice, const Arguments<Vec<A>>& args, i64 n) const {
    i64 i = 0;
    if constexpr (std::is_same_v<T, bf16> && Passes<Functor>::kPasses == 1 && Passes<Functor>::sums_in(0) == 0 &&
                  Passes<Functor>::kOptions == 0) {
      for (; i + 2 * kLanes<A> <= n; i += 2 * kLanes<A>) {
        Element<Vec<A>> even, odd;
        unroll<Passes<Functor>::kInputs>([&](auto k) BT_INLINE {
          even.in[k] = odd.in[k] = broadcast[k];
          if (!uniform[k]) load_pairs(from[k] + i, even.in[k], odd.in[k]);
        });
        Passes<Functor>::each_element(0, slice, even, args);
        Passes<Functor>::each_element(0, slice, odd, args);
        unroll<Passes<Functor>::kOutputs>([&](auto k) BT_INLINE { store_pairs(to[k] + i, even.out[k], odd.out[k]); });
      }
    }
    return i;
  }
};

template <typename Functor, typename T, int kMode>
[[gnu::noinline]] BT_FLATTEN void loop_along_in(const ReductionParams& p, const ReductionTile& shared_tile) {
  using A = Acc<T>;
  using V = Vec<A>;
  constexpr i64 kWidth = kLanes<A>, kBlock = 256 * kWidth;
  const Arguments<V> args = vector_arguments<kMode, A>(p);
  const ReductionTile tile = shared_tile;  // a local copy, which stores cannot alias
  A* const cached = static_cast<A*>(tile.cached);
  for (i64 index = 0, n = tile.length; index < tile.slices; ++index) {
    const TileRow<Functor, T> row(tile, index);
    Slice<V> slice;
    slice.length = V(A(n));
    unroll<Passes<Functor>::kSliceInputs>(
        [&](auto k) BT_INLINE { slice.in[k] = V(static_cast<const A*>(tile.slice_in[k])[index]); });
    unroll<Passes<Functor>::kPasses>([&](auto pass) BT_INLINE {
      constexpr int kTerms = Passes<Functor>::sums_in(pass), kFirst = Passes<Functor>::first_sum(pass);
      constexpr bool kCaches = Passes<Functor>::kOptions & kCachesElement,
                     kIsMax = pass == 0 && Passes<Functor>::kOptions & kFirstSumIsMax;
      const auto identity = [](int t) BT_INLINE { return V(kIsMax && t == 0 ? -kInfinity<A> : A(0)); };
      const auto combine = [](int t, V a, V b) BT_INLINE { return kIsMax && t == 0 ? max_per_lane(a, b) : a + b; };
      const auto step = [&]<typename Count>(i64 i, Count count, V* sums) BT_INLINE {
        Element<V> e;
        if constexpr (Passes<Functor>::kOptions & kUsesPosition)
          e.position = V::arange(A(0), A(1)) + V(A(tile.position + i));
        if constexpr (kCaches && pass + 1 == Passes<Functor>::kPasses) e.cached = load(cached + i);
        // The second pass finds its slice in cache, so it prefetches the next slice. Not through unroll(): GCC drops a
        // call of a lambda that only prefetches.
        if constexpr (pass == 1)
          for (int k = 0; k < Passes<Functor>::kInputs; ++k)
            __builtin_prefetch(row.from[k] + tile.in_pitch[k] + i, 0, 2);
        row.run_element(pass, slice, e, args, i, count);
        if constexpr (kCaches && pass + 2 == Passes<Functor>::kPasses) store(cached + i, e.cached);
        unroll<kTerms>([&](auto t) BT_INLINE {
          if constexpr (std::is_same_v<Count, int>) e.term[kFirst + t] = V::set(identity(t), e.term[kFirst + t], count);
          sums[t] = combine(t, sums[t], e.term[kFirst + t]);
        });
      };

      Passes<Functor>::between_passes(pass, slice, args);
      V total[kTerms + 1];
      unroll<kTerms>([&](auto t) BT_INLINE { total[t] = identity(t); });
      // Several accumulators hide the latency of addition. They restart for each block of 256 vectors, which keeps a
      // long sum accurate.
      i64 i = row.map_pairs(slice, args, n);
      constexpr int kChains = kOnlySums<Functor> ? 4 : 2;
      while (i + kChains * kWidth <= n) {
        V sums[kChains][kTerms + 1];
        unroll<kChains * kTerms>([&](auto k) BT_INLINE { sums[k % kChains][k / kChains] = identity(k / kChains); });
        for (const i64 end = min(n, i + kBlock); i + kChains * kWidth <= end; i += kChains * kWidth)
          unroll<kChains>([&](auto chain) BT_INLINE { step(i + chain * kWidth, Full{}, sums[chain]); });
        unroll<kTerms>([&](auto t) BT_INLINE {
          total[t] = combine(t, total[t], combine(t, sums[0][t], sums[1][t]));
          if constexpr (kChains == 4) total[t] = combine(t, total[t], combine(t, sums[2][t], sums[3][t]));
        });
      }
      for (; i < n; i += kWidth) step(i, int(min(kWidth, n - i)), total);
      unroll<kTerms>([&](auto t) BT_INLINE {
        slice.total[kFirst + t] = V(kIsMax && t == 0 ? max_lanes(total[t]) : sum_lanes(total[t]));
      });
    });
    Passes<Functor>::between_passes(Passes<Functor>::kPasses, slice, args);
    unroll<Passes<Functor>::kResults>(
        [&](auto k) BT_INLINE { store(static_cast<A*>(tile.result[k]) + index, slice.result[k]); });
  }
}

// Each lane is a slice. Memory is read in order, and the slices' state stays in L1.
template <typename Functor, typename T, int kMode>
[[gnu::noinline]] BT_FLATTEN void loop_across_in(const ReductionParams& p, const ReductionTile& tile) {
  using A = Acc<T>;
  static_assert(Passes<Functor>::kOptions == 0);
  using V = Vec<A>;
  constexpr i64 kWidth = kLanes<A>;
  struct State {
    Slice<V> slice;
    V sums[kReductionSums];
  };
  const Arguments<V> args = vector_arguments<kMode, A>(p);
  const i64 slices = tile.slices, vectors = ceil_div(slices, kWidth);
  const Scratch<State> buffer(vectors);  // as an array, at::vec's constructor would clear it all
  State* const states = buffer;
  for (i64 j = 0; j < vectors; ++j) {
    states[j].slice.length = V(A(tile.length));
    unroll<Passes<Functor>::kSliceInputs>(
        [&](auto k) BT_INLINE { states[j].slice.in[k] = load(static_cast<const A*>(tile.slice_in[k]) + j * kWidth); });
    Passes<Functor>::between_passes(0, states[j].slice, args);
  }
  unroll<Passes<Functor>::kPasses>([&](auto pass) BT_INLINE {
    constexpr int kTerms = Passes<Functor>::sums_in(pass), kFirst = Passes<Functor>::first_sum(pass);
    for (i64 j = 0; j < vectors; ++j) unroll<kTerms>([&](auto t) BT_INLINE { states[j].sums[t] = V(0); });
    // Several rows at a time share the loads of the slices' state.
    const auto sweep = [&]<int... kRow>(i64 position, std::integer_sequence<int, kRow...>) BT_INLINE {
      const TileRow<Functor, T> rows[] = {{tile, position + kRow}...};
      const i64 ahead = i64(sizeof...(kRow)) * tile.in_pitch[0];
      State* next = states;
      for_lanes<A>(slices, [&](i64 i, auto count) BT_INLINE {
        V sums[kTerms + 1];
        unroll<kTerms>([&](auto t) BT_INLINE { sums[t] = next->sums[t]; });
        unroll<sizeof...(kRow)>([&](auto r) BT_INLINE {
          Element<V> e;
          if constexpr (pass == 0 && !kOnlySums<Functor>) __builtin_prefetch(rows[r].from[0] + ahead + i, 0, 2);
          rows[r].run_element(pass, next->slice, e, args, i, count);
          unroll<kTerms>([&](auto t) BT_INLINE { sums[t] = sums[t] + e.term[kFirst + t]; });
        });
        unroll<kTerms>([&](auto t) BT_INLINE { next->sums[t] = sums[t]; });
        ++next;
      });
    };
    constexpr int kRows = Passes<Functor>::kSliceInputs > 1 ? 1 : Passes<Functor>::kInputs == 1 ? 4 : 2;
    i64 position = 0;
    for (; kRows > 1 && position + kRows <= tile.length; position += kRows)
      sweep(position, std::make_integer_sequence<int, kRows>{});
    for (; position < tile.length; ++position) sweep(position, std::make_integer_sequence<int, 1>{});
    for (i64 j = 0; j < vectors; ++j) {
      unroll<kTerms>([&](auto t) BT_INLINE { states[j].slice.total[kFirst + t] = states[j].sums[t]; });
      Passes<Functor>::between_passes(pass + 1, states[j].slice, args);
    }
  });
  for (i64 j = 0; j < vectors; ++j) {
    unroll<Passes<Functor>::kResults>(
        [&](auto k) BT_INLINE { store(static_cast<A*>(tile.result[k]) + j * kWidth, states[j].slice.result[k]); });
  }
}

template <typename Functor, typename T>
void loop_along(const ReductionParams& p, const ReductionTile& tile) {
  with_mode<usual_modes<Functor, T>()>(p.mode, [&](auto mode) { loop_along_in<Functor, T, mode.value>(p, tile); });
}

template <typename Functor, typename T>
void loop_across(const ReductionParams& p, const ReductionTile& tile) {
  with_mode<usual_modes<Functor, T>()>(p.mode, [&](auto mode) { loop_across_in<Functor, T, mode.value>(p, tile); });
}

// A functor that does little to each element reads bfloat16 in place. For the others, one conversion serves all
// passes.
template <typename Functor>
inline constexpr bool kIsLight =
    Passes<Functor>::kPasses == 1 || Passes<Functor>::kOutputs == 0 || requires { requires Functor::kLight; };

template <typename Functor>
using DirectType = std::conditional_t<kIsLight<Functor>, bf16, float>;

template <typename Functor>
const ReductionLoops& reduction_loops();

}  // namespace bt::cpu::BT_ISA

#define BT_REDUCTION_LOOPS(F, ...)                                                                        \
  namespace cpu::BT_ISA {                                                                                 \
  template <>                                                                                             \
  const ReductionLoops& reduction_loops<F>() {                                                            \
    static constexpr ReductionLoops loops = {                                                             \
        Passes<F>::kInputs,  Passes<F>::kSliceInputs,                                                     \
        Passes<F>::kOutputs, Passes<F>::kResults,                                                         \
        Passes<F>::kOptions, {loop_along<F, float>, loop_along<F, double>, loop_along<F, DirectType<F>>}, \
        {__VA_ARGS__},       std::is_same_v<DirectType<F>, bf16>};                                        \
    return loops;                                                                                         \
  }                                                                                                       \
  }

#define BT_REDUCTION(Functor) BT_REDUCTION_LOOPS(Functor, nullptr)
#define BT_REDUCTION_BOTH_WAYS(Functor)                                                  \
  BT_REDUCTION_LOOPS(Functor, loop_across<Functor, float>, loop_across<Functor, double>, \
                     loop_across<Functor, DirectType<Functor>>)
