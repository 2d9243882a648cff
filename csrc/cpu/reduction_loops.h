// What a functor gives the CPU reduction engine.
#pragma once
#include "common/reduction.h"
#include "cpu/kernel.h"

namespace bt {
namespace cpu {

// Whole slices, or chunks of them, in the loop's dtype. The tile's rows are the slices, or if lanes run across slices,
// the positions. A uniform input has one value a row. Uniform inputs, slice inputs and results are of the arithmetic
// type, dense, and padded to whole vectors.
struct ReductionTile {
  i64 slices, length, position;
  const void* in[kReductionInputs];
  void* out[kReductionOutputs];
  i64 in_pitch[kReductionInputs], out_pitch[kReductionOutputs];
  bool uniform[kReductionInputs];
  const void* slice_in[kReductionSliceInputs];
  void* result[kReductionResults];
  void* cached;  // room for a slice
};

inline constexpr i64 kMaxTileSlices = 1024;

using ReductionLoop = void(const ReductionParams&, const ReductionTile&);

struct ReductionLoops {
  int inputs, slice_inputs, outputs, results, options;
  ReductionLoop *along[3], *across[3];  // for float, double and bfloat16
  bool reads_bf16;
};

}  // namespace cpu

// Threads, strides, broadcasting and dtypes, around those loops. `data` has the inputs, slice inputs, outputs and
// results, in that order.
BT_CPU_KERNEL(reduction_tiles, const ReductionParams& p, const ReductionLoops& loops, void* const* data)

}  // namespace bt
