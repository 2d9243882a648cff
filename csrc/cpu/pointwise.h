// The CPU pointwise engine's loops, of which each formula gets one per dtype. pointwise_cpu.cpp drives them.
#pragma once
#include "cpu/modes.h"
#include "cpu/pairs.h"
#include "cpu/pointwise_loops.h"

namespace bt::cpu::BT_ISA {

template <typename Formula, typename T, int kMode>
[[gnu::noinline]] void vector_loop_in(const PointwiseParams& p, const Tile& tile) {
  using A = Acc<T>;
  constexpr int kInputs = Formula::kInputs, kOutputs = Formula::kOutputs;
  const Arguments<Vec<A>> args = vector_arguments<kMode, A>(p);
  for (i64 row = 0; row < tile.rows; ++row) {
    const T* from[kInputs];
    T* to[kOutputs];
    Vec<A> held[kInputs];
    bool uniform[kInputs];
    BT_UNROLLED
    for (int k = 0; k < kInputs; ++k) {
      uniform[k] = kInputs > 1 && tile.uniform[k];
      from[k] = static_cast<const T*>(tile.in[k]) + row * tile.in_pitch[k];
      held[k] = Vec<A>(uniform[k] ? static_cast<const A*>(tile.in[k])[row * tile.in_pitch[k]] : A(0));
    }
    BT_UNROLLED
    for (int k = 0; k < kOutputs; ++k) to[k] = static_cast<T*>(tile.out[k]) + row * tile.out_pitch[k];

    // Processors stall on a load whose address looks like a recent store's, and then read no further ahead. In place
    // that cannot happen, and fetching ahead only costs.
    const i64 ahead = from[0] == to[0] ? 0 : 1024 / sizeof(T);
    i64 done = 0;
    if constexpr (std::is_same_v<T, bf16> || (std::is_same_v<T, float> && kRegisters >= 16)) {
      for (const i64 columns = tile.columns; done + 2 * kLanes<A> <= columns; done += 2 * kLanes<A>) {
        Vec<A> first[kInputs], second[kInputs], first_y[kOutputs], second_y[kOutputs];
        BT_UNROLLED
        for (int k = 0; k < kInputs; ++k) {
          first[k] = second[k] = held[k];
          if (uniform[k]) continue;
          load_pairs(from[k] + done, first[k], second[k]);
          __builtin_prefetch(from[k] + done + ahead);
        }
        Formula::apply(first, first_y, args);
        Formula::apply(second, second_y, args);
        BT_UNROLLED
        for (int k = 0; k < kOutputs; ++k) store_pairs(to[k] + done, first_y[k], second_y[k]);
      }
    }
    for_lanes<A>(tile.columns - done, [&](i64 lane, auto count) BT_INLINE {
      const i64 i = done + lane;
      Vec<A> x[kInputs], y[kOutputs];
      BT_UNROLLED
      for (int k = 0; k < kInputs; ++k) x[k] = uniform[k] ? held[k] : load(from[k] + i, count);
      Formula::apply(x, y, args);
      BT_UNROLLED
      for (int k = 0; k < kOutputs; ++k) store(to[k] + i, y[k], count);
    });
  }
}

template <typename Formula, typename T>
void vector_loop(const PointwiseParams& p, const Tile& tile) {
  with_mode<usual_modes<Formula, T>()>(p.mode, [&](auto mode) { vector_loop_in<Formula, T, mode.value>(p, tile); });
}

template <typename Formula>
const DenseLoops& dense_loops();

}  // namespace bt::cpu::BT_ISA

#define BT_DENSE_LOOPS(Formula, ...)                                                                               \
  namespace cpu::BT_ISA {                                                                                          \
  template <>                                                                                                      \
  const DenseLoops& dense_loops<Formula>() {                                                                       \
    static constexpr DenseLoops loops = {Formula::kInputs, Formula::kOutputs, {__VA_ARGS__}, kOnlyMoves<Formula>}; \
    return loops;                                                                                                  \
  }                                                                                                                \
  }

#define BT_POINTWISE(Formula)                                                                                          \
  BT_DENSE_LOOPS(Formula, nullptr, vector_loop<Formula, float>, vector_loop<Formula, f16>, vector_loop<Formula, bf16>, \
                 vector_loop<Formula, double>)

#define BT_POINTWISE_MIXED(Formula) BT_POINTWISE(Formula)
#define BT_POINTWISE_MIXED_ONLY(Formula) BT_POINTWISE(Formula)

#define BT_POINTWISE_INTEGERS(Formula)                                                            \
  BT_DENSE_LOOPS(Formula, nullptr, nullptr, nullptr, nullptr, nullptr, scalar_loop<Formula, int>, \
                 scalar_loop<Formula, i64>)
