// What the pointwise engines of all back ends are given. A formula is a struct of this form:
//
//   struct Add {
//     BT_CONST int kInputs = 2, kOutputs = 1;
//     template <typename V>
//     static BT_FN void apply(BT_LOCAL const V* in, BT_LOCAL V* out, BT_LOCAL const Arguments<V>& args);
//   };
//
// For the CPU's sake it may have kUsualModes, as cpu/modes.h says, or kMoves if its output is its input.
//
// It is listed, inside namespace bt, in one of these ways:
//
//   BT_POINTWISE(Add)             V is a float or a CPU vector, and the operands are floating
//   BT_POINTWISE_MIXED(Add)       the same, for operands of any real dtype
//   BT_POINTWISE_MIXED_ONLY(Add)  the same, where some operand is never floating
//   BT_POINTWISE_INTEGERS(Add)    V is int or i64, for operands of any real dtype
#pragma once
#include "common/operand.h"
#include "common/scalar.h"

namespace bt {

BT_CONST int kPointwiseDims = 6, kPointwiseInputs = 5, kPointwiseOutputs = 3, kPointwiseScalars = 4;

// A Python number, ready for each type that a formula can compute in.
struct Number {
  Real real;
  i64 integer;
};

BT_FN float number_as(float, BT_CONSTANT Number& number) { return number.real.value; }
BT_FN int number_as(int, BT_CONSTANT Number& number) { return int(number.integer); }
BT_FN i64 number_as(i64, BT_CONSTANT Number& number) { return number.integer; }
#if !defined(__METAL_VERSION__) && !defined(__CUDACC__)
BT_FN double number_as(double, const Number& number) { return __builtin_bit_cast(double, number.real.double_bits); }
#endif

struct PointwiseOperand {
  i64 first;                   // the element to start at
  i64 stride[kPointwiseDims];  // innermost first
  DType dtype;                 // kAbsent: an input that is `number` everywhere
  int wide;                    // as in Operand
  Number number;
};

struct PointwiseParams {
  i64 size[kPointwiseDims];  // innermost first, after merging what is contiguous in every operand
  i64 rows;                  // the product of all sizes but the innermost
  PointwiseOperand in[kPointwiseInputs], out[kPointwiseOutputs];
  Number scalar[kPointwiseScalars];
  int mode[2];
  int dims;
  DType arithmetic;  // kF32, kF64, kI32 or kI64
};

// An op's non-tensor arguments, as its formula sees them.
template <typename V>
struct Arguments {
  V scalar[kPointwiseScalars];
  int mode[2];
};

// V is A, or a vector of it.
template <typename V, typename A, typename Params>
BT_FN Arguments<V> arguments_of(BT_CONSTANT Params& p) {
  return {{V(number_as(A(), p.scalar[0])), V(number_as(A(), p.scalar[1])), V(number_as(A(), p.scalar[2])),
           V(number_as(A(), p.scalar[3]))},
          {p.mode[0], p.mode[1]}};
}

}  // namespace bt
