// Reductions and scans across lanes and blocks. Every thread takes part, every thread gets the result, and
// the order of the operations is fixed.
#pragma once
#include "gpu/device.h"

namespace bt {
namespace gpu {

BT_FN float shuffle_xor(float v, int mask) { return math::from_bits(shuffle_bits_xor(math::bits_of(v), mask)); }

BT_FN u64 shuffle_xor(u64 v, int mask) {
  const u32 low = shuffle_bits_xor(u32(v), mask);
  return u64(shuffle_bits_xor(u32(v >> 32), mask)) << 32 | low;
}

BT_FN float shuffle(float v, int lane) { return math::from_bits(shuffle_bits(math::bits_of(v), lane)); }

// Floats as integers in the same order, with -0 as 0, and NaN above all.
BT_FN u32 sortable_bits(float value) {
  const u32 bits = value == 0.0f ? 0u : math::bits_of(value);
  return value != value ? 0xffffffffu : bits >> 31 ? ~bits : bits | 0x80000000u;
}

struct Sum {
  template <typename V>
  static BT_FN V combine(V a, V b) {
    return a + b;
  }
};

// Its operands must not be NaN, or the lanes would get different results.
struct Max {
  template <typename V>
  static BT_FN V combine(V a, V b) {
    return max(a, b);
  }
};

struct MaxNumber {
  static BT_FN float combine(float a, float b) { return max_number(a, b); }
};

struct Or {
  static BT_FN u64 combine(u64 a, u64 b) { return a | b; }
};

// Within each aligned group of `lanes`, a power of two up to 32 that is the same for the whole warp.
template <typename Op, typename V>
BT_FN V reduce_lanes(V v, int lanes) {
  BT_UNROLL
  for (int mask = kWarp / 2; mask > 0; mask /= 2) {
    if (mask < lanes) v = Op::combine(v, shuffle_xor(v, mask));
  }
  return v;
}

// `slots` has one element per warp, and is free again on return.
template <typename Op, int kThreads, typename V>
BT_FN V reduce_block(Place at, BT_SHARED V* slots, V v) {
  v = reduce_lanes<Op>(v, kWarp);
  if (lane_of(at) == 0) slots[warp_of(at)] = v;
  barrier();
  v = slots[0];
  BT_UNROLL
  for (int warp = 1; warp < kThreads / kWarp; ++warp) v = Op::combine(v, V(slots[warp]));
  barrier();
  return v;
}

template <typename V>
struct Scan {
  V before, total;  // the sums over lower ranks and over the block
};

template <int kThreads, typename V>
BT_FN Scan<V> scan_block(Place at, BT_SHARED V* slots, V v) {
  V before = 0;
  BT_UNROLL
  for (int mask = 1; mask < kWarp; mask *= 2) {
    const V other = shuffle_xor(v, mask);
    if (at.rank & mask) before += other;
    v += other;
  }
  if (lane_of(at) == 0) slots[warp_of(at)] = v;
  barrier();
  V total = 0;
  BT_UNROLL
  for (int warp = 0; warp < kThreads / kWarp; ++warp) {
    if (warp == warp_of(at)) before += total;
    total += slots[warp];
  }
  barrier();
  return {before, total};
}

// The fewest lanes, as a power of two up to a warp, that give each of `items` its own.
BT_FN int lanes_for(i64 items) {
  int lanes = 1;
  while (lanes < items && lanes < kWarp) lanes *= 2;
  return lanes;
}

}  // namespace gpu
}  // namespace bt
