#pragma once
#include "host/pointwise_functor.h"

namespace bt {

struct Divide {
  BT_CONST int kInputs = 2, kOutputs = 1;
  template <typename V>
  static BT_FN void apply(BT_LOCAL const V* in, BT_LOCAL V* out, BT_LOCAL const Arguments<V>&) {
    out[0] = in[0] / in[1];
  }
};
BT_POINTWISE_MIXED(Divide)

// Integers wrap, which only unsigned arithmetic promises.
struct IntegerAdd {
  BT_CONST int kInputs = 2, kOutputs = 1;
  template <typename V>
  static BT_FN void apply(BT_LOCAL const V* in, BT_LOCAL V* out, BT_LOCAL const Arguments<V>& args) {
    out[0] = V(u64(in[0]) + u64(args.scalar[0]) * u64(in[1]));
  }
};
BT_POINTWISE_INTEGERS(IntegerAdd)

struct IntegerMultiply {
  BT_CONST int kInputs = 2, kOutputs = 1;
  template <typename V>
  static BT_FN void apply(BT_LOCAL const V* in, BT_LOCAL V* out, BT_LOCAL const Arguments<V>&) {
    out[0] = V(u64(in[0]) * u64(in[1]));
  }
};
BT_POINTWISE_INTEGERS(IntegerMultiply)

// (a, b, divisor) to factor a b / divisor^power: every derivative of the four ops has this form. Dividing once for
// each power, and first, keeps what is in between from overflowing.
struct Monomial {
  BT_CONST int kInputs = 3, kOutputs = 1;
  template <typename V>
  static BT_FN void apply(BT_LOCAL const V* in, BT_LOCAL V* out, BT_LOCAL const Arguments<V>& args) {
    V quotient = in[0];
    for (int power = 0; power < args.mode[0]; ++power) quotient = quotient / in[2];
    out[0] = quotient * in[1] * args.scalar[0];
  }
};
BT_POINTWISE_MIXED(Monomial)

}  // namespace bt
