// Runs a line formula on any back end.
#pragma once
#include "cpu/reduction_loops.h"
#include "gpu/reduction.h"
#include "host/pointwise.h"

namespace bt {

// An operand. Inputs and outputs broadcast to the shape that is walked, whose last dimension is the line; constants and
// results to that shape without it. An absent one reads as `number`, and is not written.
struct LineSlot {
  LineSlot(double number = 0) : number(number) {}
  LineSlot(const Tensor& tensor) : tensor(present(tensor)) {}
  LineSlot(const OptionalTensor& tensor, double otherwise) : tensor(present(tensor)), number(otherwise) {}

  // For a constant with one value for every `count` lines of the last dimension that has lines.
  LineSlot shared_by(i64 count) && {
    group = count;
    return *this;
  }

  const Tensor* tensor = nullptr;
  double number = 0;
  i64 group = 1;
};

using LineSlots = std::initializer_list<LineSlot>;

struct LineCall {
  LineSlots in, given = {}, out = {}, result = {};
  Settings settings = {};
  bool across = false;  // lanes run along the last dimension but one, which should be the dense one
  // If set, lines are cut into chunks of this length, and results have a last dimension for those.
  i64 chunk = 0;
};

struct LineKernels {
  const cpu::LineLoops& cpu;
  const gpu::Kernel *along, *across;
};

// It computes in float64 if an input is, and else in float32.
void run_lines(const Check& check, const LineKernels& kernels, at::IntArrayRef shape, const LineCall& call);

// For a formula whose results are sums: a long line is summed in chunks, side by side.
void sum_lines(const Check& check, const LineKernels& kernels, at::IntArrayRef shape, const LineCall& call);

// The length of a chunk that gives enough tasks, and sums that stay accurate. It does not depend on the thread count.
i64 chunk_length(const Check& check, bool across);
inline i64 chunk_count(i64 length, i64 chunk) { return greater<i64>(1, ceil_div(length, chunk)); }

// out = the sums of x's last dimension.
void total(const Check& check, const Tensor& x, const Tensor& out, bool across = false);

// A kernel of its own may sum over rows in this many chunks, each into a row of `partials`, and then add those up.
i64 chunks_for(const Check& check, i64 rows, i64 width);
inline void sum_chunks(const Check& check, const Tensor& partials, const Tensor& out) {
  total(check, partials.t(), out, true);
}

BT_FOR_EACH_BUILD(template <typename Formula> const LineLoops& line_loops())

template <typename Formula>
LineKernels lines_of() {
  constexpr cpu::Builds<const cpu::LineLoops&()> builds = BT_BUILDS_OF(line_loops<Formula>);
  return {builds.best()(), if_listed<gpu::LinePasses<Formula, false>>(), if_listed<gpu::LinePasses<Formula, true>>()};
}

}  // namespace bt
