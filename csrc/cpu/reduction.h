// The CPU line engine's loops, which lines_cpu.cpp drives. The order of their sums depends on a line's length alone.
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

// Such a formula waits only for its loads and its additions.
template <typename Formula>
inline constexpr bool kOnlySums = Formula::kInputs == 1 && Formula::kPasses == 1 && Formula::kOutputs == 0;

// One row of a tile.
template <typename Formula, typename T, typename A = Acc<T>>
struct TileRow {
  const T* from[Formula::kInputs];
  T* to[Formula::kOutputs + 1];
  Vec<A> held[Formula::kInputs];
  bool uniform[Formula::kInputs];

  BT_FN TileRow(const LineTile& tile, i64 row) {
    unroll<Formula::kInputs>([&](auto k) BT_INLINE {
      from[k] = static_cast<const T*>(tile.in[k]) + row * tile.in_pitch[k];
      uniform[k] = Formula::kInputs > 1 && tile.uniform[k];
      held[k] = Vec<A>(uniform[k] ? static_cast<const A*>(tile.in[k])[row * tile.in_pitch[k]] : A(0));
    });
    unroll<Formula::kOutputs>([&](auto k)
                                  BT_INLINE { to[k] = static_cast<T*>(tile.out[k]) + row * tile.out_pitch[k]; });
  }

  template <typename Count>
  BT_FN void visit(int pass, const Line<Vec<A>>& line, Element<Vec<A>>& e, const Arguments<Vec<A>>& args, i64 i,
                   Count count) const {
    unroll<Formula::kInputs>([&](auto k) BT_INLINE { e.in[k] = uniform[k] ? held[k] : load(from[k] + i, count); });
    Formula::visit(pass, line, e, args);
    if (pass + 1 == Formula::kPasses)
      unroll<Formula::kOutputs>([&](auto k) BT_INLINE { store(to[k] + i, e.out[k], count); });
  }

  // For a formula that only maps elements: does what whole pairs of vectors there are, and returns how much that is.
  BT_FN i64 map_pairs(const Line<Vec<A>>& line, const Arguments<Vec<A>>& args, i64 n) const {
    i64 i = 0;
    if constexpr (std::is_same_v<T, bf16> && Formula::kPasses == 1 && Formula::terms(0) == 0 &&
                  Formula::kStyle == kPlain) {
      for (; i + 2 * kLanes<A> <= n; i += 2 * kLanes<A>) {
        Element<Vec<A>> even, odd;
        unroll<Formula::kInputs>([&](auto k) BT_INLINE {
          even.in[k] = odd.in[k] = held[k];
          if (!uniform[k]) load_pairs(from[k] + i, even.in[k], odd.in[k]);
        });
        Formula::visit(0, line, even, args);
        Formula::visit(0, line, odd, args);
        unroll<Formula::kOutputs>([&](auto k) BT_INLINE { store_pairs(to[k] + i, even.out[k], odd.out[k]); });
      }
    }
    return i;
  }
};

template <typename Formula, typename T, int kMode>
[[gnu::noinline]] void loop_along_in(const LineParams& p, const LineTile& given_tile) {
  using A = Acc<T>;
  using V = Vec<A>;
  constexpr i64 kWidth = kLanes<A>, kStretch = 256 * kWidth;
  const Arguments<V> args = vector_arguments<kMode, A>(p);
  const LineTile tile = given_tile;  // which no store can alias
  A* const kept = static_cast<A*>(tile.kept);
  for (i64 index = 0, n = tile.length; index < tile.lines; ++index) {
    const TileRow<Formula, T> row(tile, index);
    Line<V> line;
    line.length = V(A(n));
    unroll<Formula::kConstants>([&](auto k)
                                    BT_INLINE { line.given[k] = V(static_cast<const A*>(tile.given[k])[index]); });
    unroll<Formula::kPasses>([&](auto pass) BT_INLINE {
      constexpr int kTerms = Formula::terms(pass);
      constexpr bool kKept = Formula::kStyle & kKeeps, kPeak = pass == 0 && Formula::kStyle & kPeakFirst;
      const auto nothing = [](int t) BT_INLINE { return V(kPeak && t == 0 ? -kInfinity<A> : A(0)); };
      const auto join = [](int t, V a, V b) BT_INLINE { return kPeak && t == 0 ? larger(a, b) : a + b; };
      const auto step = [&]<typename Count>(i64 i, Count count, V* sums) BT_INLINE {
        Element<V> e;
        if constexpr (Formula::kStyle & kCounts) e.position = V::arange(A(0), A(1)) + V(A(tile.position + i));
        if constexpr (kKept && pass + 1 == Formula::kPasses) e.kept = load(kept + i);
        // Memory would be idle while the second pass finds its line in cache.
        if constexpr (pass == 1)
          unroll<Formula::kInputs>([&](auto k)
                                       BT_INLINE { __builtin_prefetch(row.from[k] + tile.in_pitch[k] + i, 0, 2); });
        row.visit(pass, line, e, args, i, count);
        if constexpr (kKept && pass + 2 == Formula::kPasses) store(kept + i, e.kept);
        unroll<kTerms>([&](auto t) BT_INLINE {
          if constexpr (std::is_same_v<Count, int>) e.term[t] = V::set(nothing(t), e.term[t], count);
          sums[t] = join(t, sums[t], e.term[t]);
        });
      };

      Formula::settle(pass, line, args);
      V total[kTerms + 1];
      unroll<kTerms>([&](auto t) BT_INLINE { total[t] = nothing(t); });
      // Several chains hide the latency; starting them afresh for each stretch keeps a long sum accurate.
      i64 i = row.map_pairs(line, args, n);
      constexpr int kChains = kOnlySums<Formula> ? 4 : 2;
      while (i + kChains * kWidth <= n) {
        V sums[kChains][kTerms + 1];
        unroll<kChains * kTerms>([&](auto k) BT_INLINE { sums[k % kChains][k / kChains] = nothing(k / kChains); });
        for (const i64 end = lesser(n, i + kStretch); i + kChains * kWidth <= end; i += kChains * kWidth)
          unroll<kChains>([&](auto chain) BT_INLINE { step(i + chain * kWidth, Full{}, sums[chain]); });
        unroll<kTerms>([&](auto t) BT_INLINE {
          total[t] = join(t, total[t], join(t, sums[0][t], sums[1][t]));
          if constexpr (kChains == 4) total[t] = join(t, total[t], join(t, sums[2][t], sums[3][t]));
        });
      }
      for (; i < n; i += kWidth) step(i, int(lesser(kWidth, n - i)), total);
      unroll<kTerms>([&](auto t)
                         BT_INLINE { line.total[t] = V(kPeak && t == 0 ? max_lanes(total[t]) : sum_lanes(total[t])); });
    });
    Formula::settle(Formula::kPasses, line, args);
    unroll<Formula::kResults>([&](auto k)
                                  BT_INLINE { store(static_cast<A*>(tile.result[k]) + index, line.result[k]); });
  }
}

// Memory is read in order, and what belongs to the lines stays in L1.
template <typename Formula, typename T, int kMode>
[[gnu::noinline]] void loop_across_in(const LineParams& p, const LineTile& tile) {
  using A = Acc<T>;
  static_assert(Formula::kStyle == kPlain);
  using V = Vec<A>;
  constexpr i64 kWidth = kLanes<A>;
  struct State {
    Line<V> line;
    V sums[kLineTerms];
  };
  const Arguments<V> args = vector_arguments<kMode, A>(p);
  const i64 lines = tile.lines, vectors = ceil_div(lines, kWidth);
  const Scratch<State> room(vectors);  // as an array, at::vec's constructor would clear it all
  State* const states = room;
  for (i64 j = 0; j < vectors; ++j) {
    states[j].line.length = V(A(tile.length));
    unroll<Formula::kConstants>(
        [&](auto k) BT_INLINE { states[j].line.given[k] = load(static_cast<const A*>(tile.given[k]) + j * kWidth); });
    Formula::settle(0, states[j].line, args);
  }
  unroll<Formula::kPasses>([&](auto pass) BT_INLINE {
    constexpr int kTerms = Formula::terms(pass);
    for (i64 j = 0; j < vectors; ++j) unroll<kTerms>([&](auto t) BT_INLINE { states[j].sums[t] = V(0); });
    // Several rows at a time share the loads of the lines' state.
    const auto sweep = [&]<int... kRow>(i64 position, std::integer_sequence<int, kRow...>) BT_INLINE {
      const TileRow<Formula, T> rows[] = {{tile, position + kRow}...};
      const i64 ahead = i64(sizeof...(kRow)) * tile.in_pitch[0];
      State* next = states;
      for_lanes<A>(lines, [&](i64 i, auto count) BT_INLINE {
        V sums[kTerms + 1];
        unroll<kTerms>([&](auto t) BT_INLINE { sums[t] = next->sums[t]; });
        unroll<sizeof...(kRow)>([&](auto r) BT_INLINE {
          Element<V> e;
          if constexpr (pass == 0 && !kOnlySums<Formula>) __builtin_prefetch(rows[r].from[0] + ahead + i, 0, 2);
          rows[r].visit(pass, next->line, e, args, i, count);
          unroll<kTerms>([&](auto t) BT_INLINE { sums[t] = sums[t] + e.term[t]; });
        });
        unroll<kTerms>([&](auto t) BT_INLINE { next->sums[t] = sums[t]; });
        ++next;
      });
    };
    constexpr int kRows = Formula::kConstants > 1 ? 1 : Formula::kInputs == 1 ? 4 : 2;
    i64 position = 0;
    for (; kRows > 1 && position + kRows <= tile.length; position += kRows)
      sweep(position, std::make_integer_sequence<int, kRows>{});
    for (; position < tile.length; ++position) sweep(position, std::make_integer_sequence<int, 1>{});
    for (i64 j = 0; j < vectors; ++j) {
      unroll<kTerms>([&](auto t) BT_INLINE { states[j].line.total[t] = states[j].sums[t]; });
      Formula::settle(pass + 1, states[j].line, args);
    }
  });
  for (i64 j = 0; j < vectors; ++j) {
    unroll<Formula::kResults>(
        [&](auto k) BT_INLINE { store(static_cast<A*>(tile.result[k]) + j * kWidth, states[j].line.result[k]); });
  }
}

template <typename Formula, typename T>
void loop_along(const LineParams& p, const LineTile& tile) {
  with_mode<usual_modes<Formula, T>()>(p.mode, [&](auto mode) { loop_along_in<Formula, T, mode.value>(p, tile); });
}

template <typename Formula, typename T>
void loop_across(const LineParams& p, const LineTile& tile) {
  with_mode<usual_modes<Formula, T>()>(p.mode, [&](auto mode) { loop_across_in<Formula, T, mode.value>(p, tile); });
}

// A formula that does little to each element reads bfloat16 where it lies. For the others, one conversion serves all
// passes.
template <typename Formula>
inline constexpr bool kIsLight =
    Formula::kPasses == 1 || Formula::kOutputs == 0 || requires { requires Formula::kLight; };

template <typename Formula>
using Direct = std::conditional_t<kIsLight<Formula>, bf16, float>;

template <typename Formula>
const LineLoops& line_loops();

}  // namespace bt::cpu::BT_ISA

#define BT_LINE_LOOPS(F, ...)                                                                   \
  namespace cpu::BT_ISA {                                                                       \
  template <>                                                                                   \
  const LineLoops& line_loops<F>() {                                                            \
    static constexpr LineLoops loops = {                                                        \
        F::kInputs,    F::kConstants,                                                           \
        F::kOutputs,   F::kResults,                                                             \
        F::kStyle,     {loop_along<F, float>, loop_along<F, double>, loop_along<F, Direct<F>>}, \
        {__VA_ARGS__}, std::is_same_v<Direct<F>, bf16>};                                        \
    return loops;                                                                               \
  }                                                                                             \
  }

#define BT_LINES(Formula) BT_LINE_LOOPS(Formula, nullptr)
#define BT_LINES_BOTH_WAYS(Formula)                                                 \
  BT_LINE_LOOPS(Formula, loop_across<Formula, float>, loop_across<Formula, double>, \
                loop_across<Formula, Direct<Formula>>)
