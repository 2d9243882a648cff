// Runs a pointwise formula on any back end.
#pragma once
#include "core/check.h"
#include "gpu/pointwise.h"

namespace bt {

// An operand, from some column on. It broadcasts to the shape that is walked, and its rows may be longer.
struct Slot {
  Slot(const Tensor& tensor, i64 column = 0) : tensor(&tensor), column(column) {}

  const Tensor* tensor;
  i64 column;
};

// What a formula receives as Arguments.
struct Settings {
  double scalar[kPointwiseScalars] = {};
  int mode[2] = {};
};

using PointwiseLoop = void(const PointwiseParams&, const void* const*, void* const*);

struct PointwiseKernels {
  cpu::Builds<PointwiseLoop> cpu;
  const gpu::Kernel& gpu;
};

void run_pointwise(const Check& check, const PointwiseKernels& kernels, at::IntArrayRef shape, c10::ArrayRef<Slot> out,
                   c10::ArrayRef<Slot> in, const Settings& settings);

namespace cpu {
namespace baseline {
template <typename Formula>
void pointwise(const PointwiseParams&, const void* const*, void* const*);
}
namespace avx2 {
template <typename Formula>
void pointwise(const PointwiseParams&, const void* const*, void* const*);
}
namespace avx512 {
template <typename Formula>
void pointwise(const PointwiseParams&, const void* const*, void* const*);
}
}  // namespace cpu

template <typename Formula>
void pointwise(const Check& check, at::IntArrayRef shape, const Slot (&out)[Formula::kOutputs],
               const Slot (&in)[Formula::kInputs], const Settings& settings = {}) {
#if defined(__x86_64__)
  constexpr cpu::Builds<PointwiseLoop> builds = {cpu::baseline::pointwise<Formula>, cpu::avx2::pointwise<Formula>,
                                                 cpu::avx512::pointwise<Formula>};
#else
  constexpr cpu::Builds<PointwiseLoop> builds = {cpu::baseline::pointwise<Formula>, nullptr, nullptr};
#endif
  run_pointwise(check, {builds, gpu::Listed<gpu::Pointwise<Formula>>::kernel}, shape, out, in, settings);
}

}  // namespace bt
