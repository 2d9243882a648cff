// Angles in fixed point, where 2^64 is a whole turn. A position times a frequency wraps around as the angle does, so it
// keeps float64's accuracy on a device that has no float64. A float32 angle is off by 0.03 at position 10^6.
#pragma once
#include "common/portable.h"

namespace bt {

struct Direction {
  float cos, sin;
};

// Taylor's series around the nearest quarter turn, to within 1e-7.
BT_FN Direction direction_of(u64 phase) {
  const u32 high = u32(phase >> 32), quarter = (high + 0x20000000u) >> 30;
  const float r = float(int(high - (quarter << 30))) * 1.46291808e-9f, s = r * r;
  const float sin = r + r * s * (-1.0f / 6 + s * (1.0f / 120 + s * (-1.0f / 5040 + s * (1.0f / 362880))));
  const float cos = 1.0f + s * (-0.5f + s * (1.0f / 24 + s * (-1.0f / 720 + s * (1.0f / 40320))));
  const float across = quarter & 1u ? -sin : cos, up = quarter & 1u ? cos : sin;
  return {quarter & 2u ? -across : across, quarter & 2u ? -up : up};
}

#if !defined(__METAL_VERSION__) && !defined(__CUDACC__)
// The phase that each of `count` pairs, from `first` on, gains in one position: ratio^pair radians.
BT_FN void fill_frequencies(double ratio, i64 first, i64 count, u64* frequencies) {
  double turns = 0.15915494309189535;
  for (i64 pair = 0; pair < first + count; ++pair, turns *= ratio) {
    if (pair >= first) frequencies[pair - first] = u64((turns < 1 ? turns : turns - __builtin_floor(turns)) * 0x1p64);
  }
}
#endif

}  // namespace bt
