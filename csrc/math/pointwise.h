// What the pointwise engines of all back ends are given. A formula is a struct of this form:
//
//   struct Add {
//     BT_CONST int kInputs = 2, kOutputs = 1;
//     template <typename V>
//     static BT_FN void apply(BT_LOCAL const V* in, BT_LOCAL V* out, BT_LOCAL const Arguments<V>& args);
//   };
//   BT_POINTWISE(Add)
#pragma once
#include "math/operand.h"

namespace bt {

BT_CONST int kPointwiseDims = 6, kPointwiseInputs = 5, kPointwiseOutputs = 3, kPointwiseScalars = 4;

struct PointwiseOperand {
  i64 first;                   // the element to start at
  i64 stride[kPointwiseDims];  // innermost first
  DType dtype;
  int wide;  // as in Operand
};

struct PointwiseParams {
  i64 size[kPointwiseDims];  // innermost first, after merging what is contiguous in every operand
  i64 rows;                  // the product of all sizes but the innermost
  PointwiseOperand in[kPointwiseInputs], out[kPointwiseOutputs];
  Real scalar[kPointwiseScalars];
  int mode[2];
  int dims;
};

// An op's non-tensor arguments, as its formula sees them.
template <typename V>
struct Arguments {
  V scalar[kPointwiseScalars];
  int mode[2];
};

}  // namespace bt
