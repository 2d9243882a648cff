// The names that the expression of a user's op can use, alike on every back end.
#pragma once
#include "common/pointwise.h"

#if !defined(__METAL_VERSION__)
#include <algorithm>
#include <cmath>
#endif

namespace expression {

// Of two types, as in max(a, 0). The result is NaN if the first is.
template <typename T, typename U>
BT_FN auto min(T a, U b) -> decltype(a + b) {
  return b < a ? b : a;
}
template <typename T, typename U>
BT_FN auto max(T a, U b) -> decltype(a + b) {
  return a < b ? b : a;
}

#if defined(__METAL_VERSION__)
// Declared here, they hide Metal's own, which are ambiguous for an integer, where C++ converts it.
#define BT_OF_ONE(space, name) \
  BT_FN float name(float x) { return space::name(x); }
#define BT_OF_TWO(space, name) \
  BT_FN float name(float x, float y) { return space::name(x, y); }
BT_OF_ONE(metal::precise, sqrt)
BT_OF_ONE(metal::precise, exp)
BT_OF_ONE(metal::precise, exp2)
BT_OF_ONE(metal::precise, log)
BT_OF_ONE(metal::precise, log2)
BT_OF_ONE(metal::precise, sin)
BT_OF_ONE(metal::precise, cos)
BT_OF_ONE(bt::math, tanh)
BT_OF_ONE(metal, floor)
BT_OF_ONE(metal, ceil)
BT_OF_ONE(metal, trunc)
BT_OF_ONE(metal, rint)
BT_OF_TWO(metal, copysign)
BT_OF_TWO(metal::precise, pow)
BT_OF_TWO(metal::precise, fmod)
BT_OF_TWO(metal::precise, atan2)
using metal::abs;
using metal::isinf;
using metal::isnan;
#else
using namespace std;
#endif

}  // namespace expression
