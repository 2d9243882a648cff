// What the line engines are told. A line is a run of elements that is reduced, and perhaps rewritten, in a few passes.
// A formula is written once, for a V that is a GPU thread's float or a CPU vector:
//
//   struct Centre {
//     BT_CONST int kInputs = 1, kConstants = 0, kOutputs = 1, kResults = 1, kPasses = 2, kStyle = kPlain;
//     static BT_FN constexpr int terms(int pass) { return pass == 0; }
//     BT_VISIT { ... }   // for each element in each pass: reads e.in, and sets e.term or, in the last pass, e.out
//     BT_SETTLE { ... }  // before each pass, and after the last: reads line.total, and sets line.held or line.result
//   };
//
// It is listed, inside namespace bt, with BT_LINES, for lanes that run along a line, or with BT_LINES_BOTH_WAYS, for
// lanes that may also run across neighbouring lines. For the CPU's sake it may have kUsualModes, as cpu/modes.h says,
// or kLight, if converting its operands in a pass of their own would leave memory idle for the others.
#pragma once
#include "common/pointwise.h"
#include "common/vec_math.h"

namespace bt {

BT_CONST int kLineDims = 3, kLineInputs = 5, kLineConstants = 7, kLineOutputs = 2, kLineResults = 5, kLineTerms = 5;

// kPeakFirst: the first pass takes the largest of its first term, ignoring NaN. kKeeps: the pass before the last sets
// e.kept. kCounts: it reads e.position.
BT_CONST int kPlain = 0, kPeakFirst = 1, kKeeps = 2, kCounts = 4;

// Inputs and outputs have a value for each element; constants and results have one for each line.
struct LineOperand {
  i64 first;
  i64 stride[kLineDims];  // between lines, innermost first
  i64 step;               // along a line; for a result, between its chunks
  i64 group;              // how many neighbouring lines share a constant
  DType dtype;            // kAbsent: `number` everywhere, or not to be written
  int wide;               // as in Operand, for the dimension that lanes run along
  Number number;
};

// A line is cut into chunks, each of which counts as a line of its own.
struct LineParams {
  i64 size[kLineDims];
  i64 length, chunk, chunks;
  LineOperand in[kLineInputs], given[kLineConstants], out[kLineOutputs], result[kLineResults];
  Number scalar[kPointwiseScalars];
  int mode[2];
  DType arithmetic;
  int across;
};

template <typename V>
struct Line {
  V length;
  V given[kLineConstants];
  V total[kLineTerms];  // of the pass before
  V held[4];
  V result[kLineResults];
};

template <typename V>
struct Element {
  V in[kLineInputs], position, kept;
  V term[kLineTerms], out[kLineOutputs];
};

#define BT_VISIT                                                                                              \
  template <typename V>                                                                                       \
  static BT_FN void visit(BT_UNUSED int pass, BT_UNUSED BT_LOCAL const Line<V>& line, BT_LOCAL Element<V>& e, \
                          BT_UNUSED BT_LOCAL const Arguments<V>& args)
#define BT_SETTLE                                                                \
  template <typename V>                                                          \
  static BT_FN void settle(BT_UNUSED int pass, BT_UNUSED BT_LOCAL Line<V>& line, \
                           BT_UNUSED BT_LOCAL const Arguments<V>& args)

// A CPU keeps a value from one pass to the next. A GPU has no room, and computes it again.
BT_FN float kept_or(float, float again) { return again; }
template <typename V>
BT_FN V kept_or(V kept, V) {
  return kept;
}

template <int kCount, typename V>
BT_FN void results_are_totals(bool now, BT_LOCAL Line<V>& line) {
  BT_UNROLL
  for (int k = 0; k < kCount; ++k) {
    if (now) line.result[k] = line.total[k];
  }
}

// A mask is read as 0 or 1. What it hides may be NaN.
template <typename V>
BT_FN V where_kept(V mask, V value, V otherwise) {
  return math::select(mask == V(0), otherwise, value);
}

}  // namespace bt
