// What a formula gives the CPU line engine.
#pragma once
#include "common/reduction.h"
#include "cpu/kernel.h"

namespace bt {
namespace cpu {

// Whole lines, or chunks, in the loop's dtype. Its rows are the lines, or if lanes run across them, the positions.
// A uniform input has one value a row. Those, the constants and the results are of the arithmetic type, dense, and
// padded to whole vectors.
struct LineTile {
  i64 lines, length, position;
  const void* in[kLineInputs];
  void* out[kLineOutputs];
  i64 in_pitch[kLineInputs], out_pitch[kLineOutputs];
  bool uniform[kLineInputs];
  const void* given[kLineConstants];
  void* result[kLineResults];
  void* kept;  // room for a line
};

inline constexpr i64 kMostTileLines = 1024;

using LineLoop = void(const LineParams&, const LineTile&);

struct LineLoops {
  int inputs, constants, outputs, results, style;
  LineLoop *along[3], *across[3];  // for float, double and bfloat16
  bool reads_bf16;
};

}  // namespace cpu

// Threads, strides, broadcasting and dtypes, around those loops. `data` has each kind of operand in turn.
BT_CPU_KERNEL(walk_lines, const LineParams& p, const LineLoops& loops, void* const* data)

}  // namespace bt
