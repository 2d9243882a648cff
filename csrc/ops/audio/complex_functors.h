// What each complex op does to an element. A real operand is a Complex whose imaginary part is not used.
#pragma once
#include "ops/audio/complex.h"
#include "ops/audio/polar.h"

namespace bt {

// Bit k of kPairs is set if input k is complex. kGivesPairs says whether the outputs are.
#define BT_COMPLEX_APPLY \
  template <typename V>  \
  static BT_FN void apply(BT_LOCAL const Complex<V>* in, BT_LOCAL Complex<V>* out)

struct ComplexMul {
  BT_CONST int kInputs = 2, kPairs = 3, kOutputs = 1, kGivesPairs = 1;
  BT_COMPLEX_APPLY { out[0] = {in[0].re * in[1].re - in[0].im * in[1].im, in[0].im * in[1].re + in[0].re * in[1].im}; }
};

struct ComplexMulConjugate {
  BT_CONST int kInputs = 2, kPairs = 3, kOutputs = 1, kGivesPairs = 1;
  BT_COMPLEX_APPLY { out[0] = {in[0].re * in[1].re + in[0].im * in[1].im, in[0].im * in[1].re - in[0].re * in[1].im}; }
};

struct ComplexAbs {
  BT_CONST int kInputs = 1, kPairs = 1, kOutputs = 1, kGivesPairs = 0;
  BT_COMPLEX_APPLY { out[0].re = math::magnitude_of(in[0]); }
};

struct ComplexAngle {
  BT_CONST int kInputs = 1, kPairs = 1, kOutputs = 1, kGivesPairs = 0;
  BT_COMPLEX_APPLY { out[0].re = math::angle_of(in[0]); }
};

struct ComplexFromPolar {
  BT_CONST int kInputs = 2, kPairs = 0, kOutputs = 1, kGivesPairs = 1;
  BT_COMPLEX_APPLY { out[0] = {in[0].re * math::cos(in[1].re), in[0].re * math::sin(in[1].re)}; }
};

// The magnitude as a divisor: at the origin, it makes both gradients 0.
template <typename V>
BT_FN V divisor_of(Complex<V> z) {
  const V size = math::magnitude_of(z);
  return math::select(size == V(0), V(math::infinity()), size);
}

// (grad, z) to grad z / |z|.
struct ComplexAbsBackward {
  BT_CONST int kInputs = 2, kPairs = 2, kOutputs = 1, kGivesPairs = 1;
  BT_COMPLEX_APPLY {
    const V size = divisor_of(in[1]);
    out[0] = {in[0].re * (in[1].re / size), in[0].re * (in[1].im / size)};
  }
};

// (grad, z) to grad i z / |z|^2.
struct ComplexAngleBackward {
  BT_CONST int kInputs = 2, kPairs = 2, kOutputs = 1, kGivesPairs = 1;
  BT_COMPLEX_APPLY {
    const V size = divisor_of(in[1]), pull = in[0].re / size;
    out[0] = {V(0) - pull * (in[1].im / size), pull * (in[1].re / size)};
  }
};

// (grad, magnitude, phase) to the gradients of the last two.
struct ComplexFromPolarBackward {
  BT_CONST int kInputs = 3, kPairs = 1, kOutputs = 2, kGivesPairs = 0;
  BT_COMPLEX_APPLY {
    const V cosine = math::cos(in[2].re), sine = math::sin(in[2].re);
    out[0].re = in[0].re * cosine + in[0].im * sine;
    out[1].re = in[1].re * (in[0].im * cosine - in[0].re * sine);
  }
};

#if !defined(__METAL_VERSION__) && !defined(__CUDACC__)
// Calls body(Formula{}).
template <typename Body>
BT_FN void with_complex_formula(ComplexOp op, Body&& body) {
  switch (op) {
    case kComplexMul: return body(ComplexMul{});
    case kComplexMulConjugate: return body(ComplexMulConjugate{});
    case kComplexAbs: return body(ComplexAbs{});
    case kComplexAngle: return body(ComplexAngle{});
    case kComplexFromPolar: return body(ComplexFromPolar{});
    case kComplexAbsBackward: return body(ComplexAbsBackward{});
    case kComplexAngleBackward: return body(ComplexAngleBackward{});
    case kComplexFromPolarBackward: return body(ComplexFromPolarBackward{});
  }
}
#endif

}  // namespace bt
