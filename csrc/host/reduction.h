// Runs a reduction functor on any back end.
#pragma once
#include "cpu/reduction_loops.h"
#include "gpu/reduction_dense.h"
#include "host/pointwise.h"

namespace bt {

// An operand of a reduction. The last dimension of the call's shape is the slice. Inputs and outputs broadcast to that
// shape, and slice inputs and results to that shape without its last dimension. An absent input reads as `number`, and
// an absent output is not written.
struct ReductionArg {
  ReductionArg(double number = 0) : number(number) {}
  ReductionArg(const Tensor& tensor) : tensor(present(tensor)) {}
  ReductionArg(const OptionalTensor& tensor, double otherwise) : tensor(present(tensor)), number(otherwise) {}

  // For a slice input of which `count` neighbouring slices share each value, as the channels of a group do.
  ReductionArg shared_by(i64 count) && {
    group = count;
    return *this;
  }

  const Tensor* tensor = nullptr;
  double number = 0;
  i64 group = 1;
};

using ReductionArgs = std::initializer_list<ReductionArg>;

struct ReductionCall {
  ReductionArgs in, slice_in = {}, out = {}, result = {};
  FunctorSettings settings = {};
  bool across = false;  // lanes run along the last dimension but one, which should be the dense one
  // If set, slices are cut into chunks of this length, and results have a last dimension for those.
  i64 chunk = 0;
};

struct ReductionKernels {
  const cpu::ReductionLoops& cpu;
  const gpu::Kernel *along, *across;
  const gpu::Kernel *dense_f32, *dense_f16, *dense_bf16;
  int weights;  // a bit for each input that the dense kernels take as a weight or a bias
};

// It computes in float64 if an input is, and else in float32.
void run_reduction(const Check& check, const ReductionKernels& kernels, at::IntArrayRef shape,
                   const ReductionCall& call);

// For a functor whose results are plain sums: the chunks of a long slice are summed in parallel, and then added up.
void run_chunked_sum(const Check& check, const ReductionKernels& kernels, at::IntArrayRef shape,
                     const ReductionCall& call);

// The length of a chunk that gives enough tasks, and sums that stay accurate. It does not depend on the thread count.
i64 chunk_length(const Check& check, bool across);
inline i64 chunk_count(i64 length, i64 chunk) { return max<i64>(1, ceil_div(length, chunk)); }

// out = the sums of x's last dimension.
void sum_last_dim(const Check& check, const Tensor& x, const Tensor& out, bool across = false);

// A handwritten kernel may sum over rows in this many chunks, each into one row of `partials`. sum_chunks() adds those
// up.
i64 chunks_for(const Check& check, i64 rows, i64 width);
inline void sum_chunks(const Check& check, const Tensor& partials, const Tensor& out) {
  sum_last_dim(check, partials.t(), out, true);
}

BT_FOR_EACH_BUILD(template <typename Functor> BT_MAY_BE_ABSENT const ReductionLoops& reduction_loops())

template <typename Functor>
ReductionKernels reduction_kernels() {
  constexpr cpu::Builds<const cpu::ReductionLoops&()> builds = BT_BUILDS_OF(reduction_loops<Functor>);
  int weights = 0;
  if constexpr (requires { gpu::WeightsOf<Functor>::value; }) weights = gpu::WeightsOf<Functor>::value;
  return {builds.best()(),
          if_listed<gpu::Reduction<Functor, false>>(),
          if_listed<gpu::Reduction<Functor, true>>(),
          if_listed<gpu::DenseReduction<Functor, float>>(),
          if_listed<gpu::DenseReduction<Functor, f16>>(),
          if_listed<gpu::DenseReduction<Functor, bf16>>(),
          weights};
}

}  // namespace bt
