// A complex value's magnitude and angle. V is a GPU thread's float or a CPU vector.
#pragma once
#include "common/vec_math.h"

namespace bt {

template <typename V>
struct Complex {
  V re, im;
};

namespace math {

// `size` is not negative.
BT_FN float with_sign_of(float x, float size) { return from_bits(bits_of(size) | (bits_of(x) & 0x80000000u)); }

#if defined(BT_ISA)
template <typename A>
BT_FN Vec<A> with_sign_of(Vec<A> x, Vec<A> size) {
  return size | (x & Vec<A>(A(-0.0)));
}

BT_FN Vec<double> angle_of(Complex<Vec<double>> z) { return z.im.atan2(z.re); }
#endif

// The larger of the parts' sizes, and the other's share of it, which is 0 at the origin. Unlike a sum of squares, these
// neither overflow nor underflow.
template <typename V>
struct Octant {
  V longer, ratio;
};

template <typename V>
BT_FN Octant<V> octant_of(Complex<V> z) {
  const V x = math::abs(z.re), y = math::abs(z.im);
  const V longer = math::select(x < y, y, x), shorter = math::select(x < y, x, y);
  return {longer, math::select(x == y, math::select(x == V(0), V(0), V(1)), shorter / longer)};
}

// As with hypot, an infinite part outweighs a NaN.
template <typename V>
BT_FN V magnitude_of(Complex<V> z) {
  const Octant<V> o = octant_of(z);
  const V endless = V(math::infinity()), size = o.longer * math::sqrt(math::fma(o.ratio, o.ratio, V(1)));
  return math::select(math::abs(z.re) == endless, endless, math::select(math::abs(z.im) == endless, endless, size));
}

// atan2(im, re). On [0, 1], atan(t) is t + t^3 P(t^2), a minimax polynomial with a relative error of 2e-8.
template <typename V>
BT_FN V angle_of(Complex<V> z) {
  const V t = octant_of(z).ratio, square = t * t;
  V p = math::fma(V(0.0029206886f), square, V(-0.0163679142f));
  p = math::fma(p, square, V(0.0432118401f));
  p = math::fma(p, square, V(-0.0755221248f));
  p = math::fma(p, square, V(0.106660038f));
  p = math::fma(p, square, V(-0.142110556f));
  p = math::fma(p, square, V(0.199937731f));
  p = math::fma(p, square, V(-0.333331525f));
  V angle = math::fma(p * square, t, t);
  angle = math::select(math::abs(z.re) < math::abs(z.im), V(1.57079633f) - angle, angle);
  angle = math::select(with_sign_of(z.re, V(1)) < V(0), V(3.14159265f) - angle, angle);
  return with_sign_of(z.im, math::abs(angle));
}

}  // namespace math
}  // namespace bt
