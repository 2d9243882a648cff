// The formulas that several families use.
#pragma once
#include "host/pointwise_functor.h"

namespace bt {

// The engines do the moving and the converting.
struct Move {
  BT_CONST int kInputs = 1, kOutputs = 1, kMoves = 1;
  template <typename V>
  static BT_FN void apply(BT_LOCAL const V* in, BT_LOCAL V* out, BT_LOCAL const Arguments<V>&) {
    out[0] = in[0];
  }
};
BT_POINTWISE_MIXED(Move)

// a + alpha b.
struct Add {
  BT_CONST int kInputs = 2, kOutputs = 1;
  template <typename V>
  static BT_FN void apply(BT_LOCAL const V* in, BT_LOCAL V* out, BT_LOCAL const Arguments<V>& args) {
    out[0] = math::fma(in[1], args.scalar[0], in[0]);
  }
};
BT_POINTWISE_MIXED(Add)

struct Multiply {
  BT_CONST int kInputs = 2, kOutputs = 1;
  template <typename V>
  static BT_FN void apply(BT_LOCAL const V* in, BT_LOCAL V* out, BT_LOCAL const Arguments<V>&) {
    out[0] = in[0] * in[1];
  }
};
BT_POINTWISE_MIXED(Multiply)

}  // namespace bt
