// The CPU pointwise engine. A formula supplies one dense loop per storage type; pointwise_cpu.cpp does
// threads, strides, broadcasting and mixed dtypes for all of them.
#pragma once
#include "cpu/vec_math.h"
#include "math/pointwise.h"

namespace bt::cpu::BT_ISA {

using DenseLoop = void(const PointwiseParams& p, const void* const* in, void* const* out, i64 n);

struct DenseLoops {
  int inputs, outputs;
  DenseLoop* by_dtype[kF64 + 1];
};

void run_pointwise(const DenseLoops& loops, const PointwiseParams& p, const void* const* in, void* const* out);

template <typename Formula, typename T>
void dense_loop(const PointwiseParams& p, const void* const* in, void* const* out, i64 n) {
  using A = Acc<T>;
  Arguments<Vec<A>> args;
  for (int i = 0; i < kPointwiseScalars; ++i) args.scalar[i] = Vec<A>(value_of<A>(p.scalar[i]));
  for (int i = 0; i < 2; ++i) args.mode[i] = p.mode[i];
  const T* from[Formula::kInputs];
  T* to[Formula::kOutputs];
  for (int k = 0; k < Formula::kInputs; ++k) from[k] = static_cast<const T*>(in[k]);
  for (int k = 0; k < Formula::kOutputs; ++k) to[k] = static_cast<T*>(out[k]);

  for_lanes<A>(n, [&](i64 i, auto count) BT_INLINE {
    Vec<A> x[Formula::kInputs], y[Formula::kOutputs];
    BT_UNROLLED
    for (int k = 0; k < Formula::kInputs; ++k) x[k] = load(from[k] + i, count);
    Formula::apply(x, y, args);
    BT_UNROLLED
    for (int k = 0; k < Formula::kOutputs; ++k) store(to[k] + i, y[k], count);
  });
}

template <typename Formula>
void pointwise(const PointwiseParams& p, const void* const* in, void* const* out) {
  static constexpr DenseLoops loops = {Formula::kInputs,
                                       Formula::kOutputs,
                                       {nullptr, dense_loop<Formula, float>, dense_loop<Formula, f16>,
                                        dense_loop<Formula, bf16>, dense_loop<Formula, double>}};
  run_pointwise(loops, p, in, out);
}

}  // namespace bt::cpu::BT_ISA

#define BT_POINTWISE(Formula) \
  template void cpu::BT_ISA::pointwise<Formula>(const PointwiseParams&, const void* const*, void* const*);
