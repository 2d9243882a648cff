// Value i of a random tensor is a function of word i of the stream alone.
#pragma once
#include "common/operand.h"
#include "common/vec_math.h"
#include "cpu/kernel.h"

namespace bt {

enum Distribution : int { kUniform, kBernoulli, kNormal };

// With u = (word >> 8) 2^-24, a Bernoulli value is u < offset, and a uniform is (u - offset) factor, which rounds once
// with or without FMA. A normal is the z whose distribution function is below + mass w, with w = (word + 0.5) 2^-32;
// the mass beyond z is above + mass (1 - w). Those three are in units of exp(-depth / 2), so that an interval far out
// does not underflow. Every value is then clamped.
struct DrawParams {
  i64 count, rng_step;
  Operand out;
  Distribution distribution;
  float offset, factor;
  float below, above, mass, depth;
  float low, high;
};

// The z above 0 that has exp(-square / 2) beyond it. With t the square's root it is t - (P(1 / t) + log(square) Q(1 /
// t)) / t, a minimax fit with an error of 1e-7 max(1, t / 2).
template <typename V>
BT_FN V normal_quantile(V square) {
  const V s = math::rsqrt(square);
  const V p =
      math::fma(math::fma(math::fma(V(-0.928406817f), s, V(-0.177156414f)), s, V(1.42987645f)), s, V(0.945993917f));
  const V q =
      math::fma(math::fma(math::fma(V(-0.160861019f), s, V(-0.634940245f)), s, V(-0.210266903f)), s, V(0.497760887f));
  return (square - math::fma(math::log(square), q, p)) * s;
}

// From a word's upper 24 bits and its lower 8, as numbers. A normal is only half done: this is its signed `square`.
template <typename V>
BT_FN V drawn(BT_CONSTANT DrawParams& p, V upper, V lower) {
  const V unit = V(1.0f / 16777216), u = upper * unit;
  if (p.distribution == kBernoulli) return math::select(u < V(p.offset), V(1), V(0));
  if (p.distribution == kUniform) return math::clamp((u - V(p.offset)) * V(p.factor), V(p.low), V(p.high));
  const V fine = (lower + V(0.5f)) * V(1.0f / 256);
  const V under = math::fma((upper + fine) * unit, V(p.mass), V(p.below));
  const V over = math::fma((V(16777215.0f) - upper + (V(1) - fine)) * unit, V(p.mass), V(p.above));
  const V square = math::fma(math::log(math::at_most(under, over)), V(-2), V(p.depth));
  return math::select(under < over, V(0) - square, square);
}

template <typename V>
BT_FN V normal_from(BT_CONSTANT DrawParams& p, V square) {
  const V z = normal_quantile(math::abs(square));
  return math::clamp(math::select(square < V(0), V(0) - z, z), V(p.low), V(p.high));
}

BT_CPU_KERNEL(draw, const DrawParams& p, const i64* rng, void* out)

}  // namespace bt
