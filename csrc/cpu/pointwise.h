// The CPU pointwise engine's loops, of which each functor gets one per dtype. pointwise_cpu.cpp drives them.
#pragma once
#include "cpu/modes.h"
#include "cpu/pairs.h"
#include "cpu/pointwise_loops.h"

namespace bt::cpu::BT_ISA {

template <typename Functor, typename T, int kMode>
[[gnu::noinline]] BT_FLATTEN void vector_loop_in(const PointwiseParams& p, const Tile& tile) {
  using A = Acc<T>;
  constexpr int kInputs = Arity<Functor>::kInputs, kOutputs = Arity<Functor>::kOutputs;
  const Arguments<Vec<A>> args = vector_arguments<kMode, A>(p);
  for (i64 row = 0; row < tile.rows; ++row) {
    const T* from[kInputs];
    T* to[kOutputs];
    Vec<A> broadcast[kInputs];
    bool uniform[kInputs];
    BT_UNROLLED
    for (int k = 0; k < kInputs; ++k) {
      uniform[k] = kInputs > 1 && tile.uniform[k];
      from[k] = static_cast<const T*>(tile.in[k]) + row * tile.in_pitch[k];
      broadcast[k] = Vec<A>(uniform[k] ? static_cast<const A*>(tile.in[k])[row * tile.in_pitch[k]] : A(0));
    }
    BT_UNROLLED
    for (int k = 0; k < kOutputs; ++k) to[k] = static_cast<T*>(tile.out[k]) + row * tile.out_pitch[k];

    // Prefetching hides 4K aliasing: a processor stalls on a load whose address looks like a recent store's. An op in
    // place has none, and there prefetching only costs.
    const i64 ahead = from[0] == to[0] ? 0 : 1024 / sizeof(T);
    i64 done = 0;
    if constexpr (std::is_same_v<T, bf16> || (std::is_same_v<T, float> && kRegisters >= 16)) {
      for (const i64 columns = tile.columns; done + 2 * kLanes<A> <= columns; done += 2 * kLanes<A>) {
        Vec<A> first[kInputs], second[kInputs], first_y[kOutputs], second_y[kOutputs];
        BT_UNROLLED
        for (int k = 0; k < kInputs; ++k) {
          first[k] = second[k] = broadcast[k];
          if (uniform[k]) continue;
          load_pairs(from[k] + done, first[k], second[k]);
          __builtin_prefetch(from[k] + done + ahead);
        }
        apply_functor<Functor>(first, first_y, args);
        apply_functor<Functor>(second, second_y, args);
        BT_UNROLLED
        for (int k = 0; k < kOutputs; ++k) store_pairs(to[k] + done, first_y[k], second_y[k]);
      }
    }
    for_lanes<A>(tile.columns - done, [&](i64 lane, auto count) BT_INLINE {
      const i64 i = done + lane;
      Vec<A> x[kInputs], y[kOutputs];
      BT_UNROLLED
      for (int k = 0; k < kInputs; ++k) x[k] = uniform[k] ? broadcast[k] : load(from[k] + i, count);
      apply_functor<Functor>(x, y, args);
      BT_UNROLLED
      for (int k = 0; k < kOutputs; ++k) store(to[k] + i, y[k], count);
    });
  }
}

template <typename Functor, typename T>
void vector_loop(const PointwiseParams& p, const Tile& tile) {
  with_mode<usual_modes<Functor, T>()>(p.mode, [&](auto mode) { vector_loop_in<Functor, T, mode.value>(p, tile); });
}

template <typename Functor>
const PointwiseLoops& pointwise_loops();

}  // namespace bt::cpu::BT_ISA

#define BT_POINTWISE_LOOPS(Functor, ...)                                                        \
  namespace cpu::BT_ISA {                                                                       \
  template <>                                                                                   \
  const PointwiseLoops& pointwise_loops<Functor>() {                                            \
    static constexpr PointwiseLoops loops = {                                                   \
        Arity<Functor>::kInputs, Arity<Functor>::kOutputs, {__VA_ARGS__}, kOnlyMoves<Functor>}; \
    return loops;                                                                               \
  }                                                                                             \
  }

#define BT_POINTWISE(Functor)                                                                  \
  BT_POINTWISE_LOOPS(Functor, nullptr, vector_loop<Functor, float>, vector_loop<Functor, f16>, \
                     vector_loop<Functor, bf16>, vector_loop<Functor, double>)

#define BT_POINTWISE_MIXED(Functor) BT_POINTWISE(Functor)
#define BT_POINTWISE_MIXED_ONLY(Functor) BT_POINTWISE(Functor)

#define BT_POINTWISE_INTEGERS(Functor)                                                                \
  BT_POINTWISE_LOOPS(Functor, nullptr, nullptr, nullptr, nullptr, nullptr, scalar_loop<Functor, int>, \
                     scalar_loop<Functor, i64>)
