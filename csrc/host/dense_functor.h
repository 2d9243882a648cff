// Lists a functor for a GPU's dense path too. That takes time to compile, so it is for the ops that models spend theirs
// in.
//
//   BT_DENSE_POINTWISE(Functor)
//   BT_DENSE_REDUCTION(Functor, weights)   `weights` has a bit for each input that is a weight or a bias
#pragma once
#if defined(BT_ISA)
#define BT_DENSE_POINTWISE(Functor)
#define BT_DENSE_REDUCTION(Functor, weights)
#else
#include "gpu/pointwise_dense.h"
#include "gpu/reduction_dense.h"

#define BT_DENSE_POINTWISE(Functor)        \
  namespace gpu {                          \
  BT_KERNEL(DensePointwise<Functor, f16>)  \
  BT_KERNEL(DensePointwise<Functor, bf16>) \
  }

#define BT_DENSE_REDUCTION(Functor, weights) \
  namespace gpu {                            \
  template <>                                \
  struct WeightsOf<Functor> {                \
    BT_CONST int value = weights;            \
  };                                         \
  BT_KERNEL(DenseReduction<Functor, float>)  \
  BT_KERNEL(DenseReduction<Functor, f16>)    \
  BT_KERNEL(DenseReduction<Functor, bf16>)   \
  }
#endif
