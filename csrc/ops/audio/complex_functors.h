// What each complex op does to an element. A real operand is a Complex whose imaginary part is not used.
#pragma once
#include "common/functor.h"
#include "ops/audio/complex.h"
#include "ops/audio/polar.h"

namespace bt {

// Bit k of a functor's kComplexInputBits is set if input k is complex. kComplexOutput says whether its outputs are.
#define BT_COMPLEX_APPLY \
  template <typename V>  \
  static BT_FN void apply(BT_LOCAL const Inputs<Complex<V>>& in, BT_LOCAL Outputs<Complex<V>>& out)

template <typename Functor, typename V>
BT_FN void apply_complex(BT_LOCAL const Complex<V>* in, BT_LOCAL Complex<V>* out) {
  Functor::apply(named<typename InputsOf<Functor, Complex<V>>::type>(in),
                 named<typename OutputsOf<Functor, Complex<V>>::type>(out));
}

struct ComplexMul {
  BT_CONST int kComplexInputBits = 0b11, kComplexOutput = 1;
  BT_INPUTS(a, b)
  BT_OUTPUTS(z)
  BT_COMPLEX_APPLY { out.z = {in.a.re * in.b.re - in.a.im * in.b.im, in.a.im * in.b.re + in.a.re * in.b.im}; }
};

// a conj(b).
struct ComplexMulConjugate {
  BT_CONST int kComplexInputBits = 0b11, kComplexOutput = 1;
  BT_INPUTS(a, b)
  BT_OUTPUTS(z)
  BT_COMPLEX_APPLY { out.z = {in.a.re * in.b.re + in.a.im * in.b.im, in.a.im * in.b.re - in.a.re * in.b.im}; }
};

struct ComplexAbs {
  BT_CONST int kComplexInputBits = 0b1, kComplexOutput = 0;
  BT_INPUTS(z)
  BT_OUTPUTS(magnitude)
  BT_COMPLEX_APPLY { out.magnitude.re = math::magnitude_of(in.z); }
};

struct ComplexAngle {
  BT_CONST int kComplexInputBits = 0b1, kComplexOutput = 0;
  BT_INPUTS(z)
  BT_OUTPUTS(angle)
  BT_COMPLEX_APPLY { out.angle.re = math::angle_of(in.z); }
};

struct ComplexFromPolar {
  BT_CONST int kComplexInputBits = 0b00, kComplexOutput = 1;
  BT_INPUTS(magnitude, phase)
  BT_OUTPUTS(z)
  BT_COMPLEX_APPLY { out.z = {in.magnitude.re * math::cos(in.phase.re), in.magnitude.re * math::sin(in.phase.re)}; }
};

// |z|, but infinity at the origin, so that dividing by it gives a gradient of 0 there.
template <typename V>
BT_FN V divisor_of(Complex<V> z) {
  const V size = math::magnitude_of(z);
  return math::select(size == V(0), V(math::infinity()), size);
}

// grad z / |z|.
struct ComplexAbsBackward {
  BT_CONST int kComplexInputBits = 0b10, kComplexOutput = 1;
  BT_INPUTS(grad, z)
  BT_OUTPUTS(grad_z)
  BT_COMPLEX_APPLY {
    const V size = divisor_of(in.z);
    out.grad_z = {in.grad.re * (in.z.re / size), in.grad.re * (in.z.im / size)};
  }
};

// grad i z / |z|^2.
struct ComplexAngleBackward {
  BT_CONST int kComplexInputBits = 0b10, kComplexOutput = 1;
  BT_INPUTS(grad, z)
  BT_OUTPUTS(grad_z)
  BT_COMPLEX_APPLY {
    const V size = divisor_of(in.z), factor = in.grad.re / size;
    out.grad_z = {V(0) - factor * (in.z.im / size), factor * (in.z.re / size)};
  }
};

struct ComplexFromPolarBackward {
  BT_CONST int kComplexInputBits = 0b001, kComplexOutput = 0;
  BT_INPUTS(grad, magnitude, phase)
  BT_OUTPUTS(grad_magnitude, grad_phase)
  BT_COMPLEX_APPLY {
    const V cosine = math::cos(in.phase.re), sine = math::sin(in.phase.re);
    out.grad_magnitude.re = in.grad.re * cosine + in.grad.im * sine;
    out.grad_phase.re = in.magnitude.re * (in.grad.im * cosine - in.grad.re * sine);
  }
};

#if !defined(__METAL_VERSION__) && !defined(__CUDACC__)
// Calls body(Functor{}).
template <typename Body>
BT_FN void with_complex_functor(ComplexOp op, Body&& body) {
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
