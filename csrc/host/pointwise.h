// Runs a pointwise formula on any back end.
#pragma once
#include "cpu/pointwise_loops.h"
#include "gpu/pointwise_mixed.h"
#include "host/check.h"

namespace bt {

// An operand, from some column on. It broadcasts to the shape that is walked, and its rows may be longer. An input
// may be a number, or on any device a 0-d CPU tensor.
struct Slot {
  Slot(const Tensor& tensor, i64 column = 0) : tensor(&tensor), column(column) {}
  Slot(at::Scalar number) : number(std::move(number)) {}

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

struct Settings {
  // What a formula receives as Arguments.
  Constant scalar[kPointwiseScalars] = {};
  int mode[2] = {};
  // The formula computes in float32, float64, int32 or int64, whichever suits this dtype, or else the first output's.
  std::optional<at::ScalarType> computes_as = std::nullopt;
};

// Those that a formula was not listed for are null.
struct PointwiseKernels {
  const cpu::DenseLoops& cpu;
  const gpu::Kernel *packed, *mixed, *int32, *int64;
};

void run_pointwise(const Check& check, const PointwiseKernels& kernels, at::IntArrayRef shape, c10::ArrayRef<Slot> out,
                   c10::ArrayRef<Slot> in, const Settings& settings);

BT_FOR_EACH_BUILD(template <typename Formula> const DenseLoops& dense_loops())

template <typename K>
const gpu::Kernel* if_listed() {
  if constexpr (requires { gpu::Listed<K>::kernel; }) return &gpu::Listed<K>::kernel;
  return nullptr;
}

template <typename Formula>
void pointwise(const Check& check, at::IntArrayRef shape, const Slot (&out)[Formula::kOutputs],
               const Slot (&in)[Formula::kInputs], const Settings& settings = {}) {
  constexpr cpu::Builds<const cpu::DenseLoops&()> builds = BT_BUILDS_OF(dense_loops<Formula>);
  const PointwiseKernels kernels = {
      builds.best()(), if_listed<gpu::Pointwise<Formula>>(), if_listed<gpu::PointwiseMixed<Formula, float>>(),
      if_listed<gpu::PointwiseMixed<Formula, int>>(), if_listed<gpu::PointwiseMixed<Formula, i64>>()};
  run_pointwise(check, kernels, shape, out, in, settings);
}

}  // namespace bt
