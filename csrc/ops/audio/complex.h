// Pointwise ops on complex values, which are pairs of reals. The pointwise engines would read each part as a strided
// tensor of its own; these kernels read a pair at once.
#pragma once
#include "common/operand.h"
#include "cpu/kernel.h"

namespace bt {

BT_CONST int kComplexDims = 4, kComplexInputs = 3, kComplexOutputs = 2;

enum ComplexOp : int {
  kComplexMul,
  kComplexMulConjugate,
  kComplexAbs,
  kComplexAngle,
  kComplexFromPolar,
  kComplexAbsBackward,
  kComplexAngleBackward,
  kComplexFromPolarBackward
};

struct ComplexInput {
  i64 stride[kComplexDims];  // innermost first
  i64 part;                  // from a real part to its imaginary one
  DType dtype;
  int aligned;  // it starts on a 16-byte boundary
};

// The outputs are contiguous.
struct ComplexParams {
  i64 size[kComplexDims];  // innermost first, after merging what every input walks as one
  i64 rows;                // the product of all sizes but the innermost
  ComplexInput in[kComplexInputs];
  DType out;
  ComplexOp op;
};

BT_CPU_KERNEL(map_complex, const ComplexParams& p, const void* in0, const void* in1, const void* in2, void* out0,
              void* out1)

}  // namespace bt
