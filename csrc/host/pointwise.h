// Runs a pointwise functor on any back end.
#pragma once
#include "cpu/pointwise_loops.h"
#include "gpu/pointwise_dense.h"
#include "gpu/pointwise_mixed.h"
#include "host/check.h"

namespace bt {

// An operand of a pointwise call. A tensor broadcasts to the call's shape; its rows may be longer, and are then read
// from `column` on. An input may also be a number, or on any device a 0-d CPU tensor.
struct PointwiseArg {
  PointwiseArg(const Tensor& tensor, i64 column = 0) : tensor(&tensor), column(column) {}
  PointwiseArg(at::Scalar number) : number(std::move(number)) {}

  const Tensor* tensor = nullptr;
  i64 column = 0;
  at::Scalar number;
};

// A `float` or `Scalar` argument.
struct Constant {
  Constant() = default;
  Constant(double value) : number{real(value), 0} {}
  Constant(const at::Scalar& value);

  Number number = {};
};

struct FunctorSettings {
  // The functor's BT_SCALARS and BT_MODES, in their order.
  Constant scalar[kPointwiseScalars] = {};
  int mode[2] = {};
  // The functor computes in float32, float64, int32 or int64, whichever suits this dtype, or else the first output's.
  std::optional<at::ScalarType> computes_as = std::nullopt;
};

// Those that a functor was not listed for are null.
struct PointwiseKernels {
  const cpu::PointwiseLoops& cpu;
  const gpu::Kernel *packed, *mixed, *int32, *int64;
  const gpu::Kernel *dense_f16 = nullptr, *dense_bf16 = nullptr;
};

void run_pointwise(const Check& check, const PointwiseKernels& kernels, at::IntArrayRef shape,
                   c10::ArrayRef<PointwiseArg> out, c10::ArrayRef<PointwiseArg> in, const FunctorSettings& settings);

BT_FOR_EACH_BUILD(template <typename Functor> BT_MAY_BE_ABSENT const PointwiseLoops& pointwise_loops())

template <typename K>
const gpu::Kernel* if_listed() {
  if constexpr (requires { gpu::Listed<K>::kernel; }) return &gpu::Listed<K>::kernel;
  return nullptr;
}

template <typename Functor>
void pointwise(const Check& check, at::IntArrayRef shape, const PointwiseArg (&out)[Arity<Functor>::kOutputs],
               const PointwiseArg (&in)[Arity<Functor>::kInputs], const FunctorSettings& settings = {}) {
  constexpr cpu::Builds<const cpu::PointwiseLoops&()> builds = BT_BUILDS_OF(pointwise_loops<Functor>);
  const PointwiseKernels kernels = {builds.best()(),
                                    if_listed<gpu::Pointwise<Functor>>(),
                                    if_listed<gpu::PointwiseMixed<Functor, float>>(),
                                    if_listed<gpu::PointwiseMixed<Functor, int>>(),
                                    if_listed<gpu::PointwiseMixed<Functor, i64>>(),
                                    if_listed<gpu::DensePointwise<Functor, f16>>(),
                                    if_listed<gpu::DensePointwise<Functor, bf16>>()};
  run_pointwise(check, kernels, shape, out, in, settings);
}

}  // namespace bt
