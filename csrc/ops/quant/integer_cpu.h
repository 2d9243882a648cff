// Rounding activations to int8.
#pragma once
#include "cpu/lanes.h"
#include "ops/quant/decode_cpu.h"

namespace bt::cpu::BT_ISA {

// The step that takes the largest of `count` values, which are whole vectors, to 127. It is NaN if one is not finite.
BT_FN float int8_step(const float* x, i64 count) {
  using V = Vec<float>;
  V absmax(0), nan_unless_finite(0);
  for (i64 i = 0; i < count; i += kWidth) {
    absmax = max_per_lane(absmax, load(x + i).abs());
    nan_unless_finite = nan_unless_finite + load(x + i) * V(0);
  }
  return max_lanes(absmax) / 127 + sum_lanes(nan_unless_finite);
}

// Rounds values to multiples of the step. A subnormal step gives zeros.
BT_FN void round_to_int8(const float* __restrict x, i64 count, float step, u8* __restrict to) {
  const float inverse = step >= std::numeric_limits<float>::min() ? 1 / step : 0;
  // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
  for (i64 i = 0; i < count; ++i) to[i] = u8(math::bits_of(x[i] * inverse + 0x1.8p23f));
}

BT_FN int sum_of_int8(const u8* codes, int count) {
  int sum = 0;
  for (int i = 0; i < count; ++i) sum += int8_t(codes[i]);
  return sum;
}

}  // namespace bt::cpu::BT_ISA
