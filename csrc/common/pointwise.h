// What the pointwise engines of all back ends are given. A pointwise functor (see common/functor.h) has this form:
//
//   struct Add {
//     BT_INPUTS(a, b)
//     BT_SCALARS(alpha)
//     BT_OUTPUTS(sum)
//     BT_APPLY { out.sum = in.a + scalar.alpha * in.b; }
//   };
//
// Two optional constants speed up the CPU: kUsualModes (see cpu/modes.h), and kMoves if the output is the input.
//
//
// It is listed, inside namespace bt, in one of these ways:
//
//   BT_POINTWISE(Add)             V is a float or a CPU vector, and the operands are floating
//   BT_POINTWISE_MIXED(Add)       the same, for operands of any real dtype
//   BT_POINTWISE_MIXED_ONLY(Add)  the same, where some operand is never floating
//   BT_POINTWISE_INTEGERS(Add)    V is int or i64, for operands of any real dtype
#pragma once
#include "common/functor.h"
#include "common/operand.h"
#include "common/scalar.h"

namespace bt {

BT_CONST int kPointwiseDims = 6, kPointwiseInputs = 5, kPointwiseOutputs = 3, kPointwiseScalars = 4;

// A Python number, ready for each type that a functor can compute in.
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
  int vectorizable;            // as in Operand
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

// An op's non-tensor arguments, as its functor sees them.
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

#define BT_APPLY                         \
  template <typename V, typename Groups> \
  static BT_FN void apply(BT_READS(Inputs) in, BT_READS(Scalars) scalar, BT_READS(Modes) mode, BT_WRITES(Outputs) out)

template <typename Functor, typename V>
struct PointwiseGroups {
  typedef typename InputsOf<Functor, V>::type Inputs;
  typedef typename ScalarsOf<Functor, V>::type Scalars;
  typedef typename ModesOf<Functor, int>::type Modes;
  typedef typename OutputsOf<Functor, V>::type Outputs;
};

// How an engine calls a functor.
template <typename Functor, typename V>
BT_FN void apply_functor(BT_LOCAL const V* in, BT_LOCAL V* out, BT_LOCAL const Arguments<V>& args) {
  typedef PointwiseGroups<Functor, V> G;
  Functor::template apply<V, G>(named<typename G::Inputs>(in), named<typename G::Scalars>(args.scalar),
                                named<typename G::Modes>(args.mode), named<typename G::Outputs>(out));
}

}  // namespace bt
