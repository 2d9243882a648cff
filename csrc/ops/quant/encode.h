// Choosing a block's scales and codes, for the CPU and the GPU alike. The search is written for a V whose lanes are
// different groups. A GPU compiler may fuse its sums, and so settle a near tie between two grids the other way.
#pragma once
#include "common/blocks.h"
#include "common/vec_math.h"

namespace bt {

// To the nearest integer, ties to even, for a magnitude under 2^22.
template <typename V>
BT_FN V nearest(V x) {
  return (x + V(12582912.0f)) - V(12582912.0f);
}

template <typename V>
BT_FN V ratio(V a, V b) {
  return math::select(b == V(0), V(0), a / b);
}

// A group's ideal scale, for each half, and its min. A weight that is not finite makes the scale NaN.
template <typename V>
struct Fit {
  V scale[2], min;
};

// The value with the largest magnitude, or the first of several.
template <typename V>
BT_FN V extreme(BT_LOCAL const V* x, int n) {
  V found = V(0);
  BT_UNROLL
  for (int i = 0; i < n; ++i) found = math::select(math::abs(x[i]) > math::abs(found), x[i], found);
  return found;
}

// The K formats try grids up to a step finer and coarser than the range suggests, and fit each by least squares.
BT_CONST int kGrids = 9;
BT_FN float grid_offset(int i) { return 0.25f * float(i - kGrids / 2); }

template <typename V>
BT_FN V search_scale(BT_LOCAL const V* x) {
  const V absmax = extreme(x, 16);
  V best = V(0), best_gain = V(0);
  for (int grid = 0; grid < kGrids; ++grid) {
    const V inverse = ratio(V(-32.0f - grid_offset(grid)), absmax);
    V xq = V(0), qq = V(0);
    BT_UNROLL
    for (int i = 0; i < 16; ++i) {
      const V q = math::clamp(nearest(x[i] * inverse), V(-32), V(31));
      xq = xq + x[i] * q;
      qq = qq + q * q;
    }
    const V scale = ratio(xq, qq), gain = scale * xq;
    best = math::select(gain > best_gain, scale, best);
    best_gain = math::select(gain > best_gain, gain, best_gain);
  }
  return best;
}

// The format cannot store a positive min.
template <typename V>
BT_FN Fit<V> search_scale_and_min(BT_LOCAL const V* x, V low, V high, float top) {
  low = math::select(low < V(0), low, V(0));
  V sum = V(0);
  BT_UNROLL
  for (int i = 0; i < kGroupSize; ++i) sum = sum + x[i];
  Fit<V> best = {{(high - low) / V(top), V(0)}, low};
  V best_gain = V(0);
  for (int grid = 0; grid < kGrids; ++grid) {
    const V inverse = ratio(V(top + grid_offset(grid)), high - low);
    V q1 = V(0), qq = V(0), xq = V(0);
    BT_UNROLL
    for (int i = 0; i < kGroupSize; ++i) {
      const V q = math::clamp(nearest((x[i] - low) * inverse), V(0), V(top));
      q1 = q1 + q;
      qq = qq + q * q;
      xq = xq + x[i] * q;
    }
    const V determinant = V(kGroupSize) * qq - q1 * q1, free_min = ratio(qq * sum - q1 * xq, determinant);
    const V group_min = math::select(free_min < V(0), free_min, V(0));
    const V scale = ratio(xq - group_min * q1, qq),
            gain = scale * xq + group_min * sum;  // what the fit takes off the squared error
    best.scale[0] = math::select(gain > best_gain, scale, best.scale[0]);
    best.min = math::select(gain > best_gain, group_min, best.min);
    best_gain = math::select(gain > best_gain, gain, best_gain);
  }
  return best;
}

template <typename V>
BT_FN Fit<V> fit_group(QType type, BT_LOCAL const V* x) {
  V low = x[0], high = x[0], nan_unless_finite = V(0);
  BT_UNROLL
  for (int i = 0; i < kGroupSize; ++i) {
    low = math::select(x[i] < low, x[i], low);
    high = math::select(x[i] > high, x[i], high);
    nan_unless_finite = nan_unless_finite + x[i] * V(0);
  }
  const float top = float((1 << code_bits(type)) - 1);
  Fit<V> fit = {{V(0), V(0)}, V(0)};
  if (type == kQ6_K) {
    fit.scale[0] = search_scale(x);
    fit.scale[1] = search_scale(x + 16);
  } else if (type >= kQ4_K) {
    fit = search_scale_and_min(x, low, high, top);
  } else if (has_min(type)) {
    fit.scale[0] = (high - low) / V(top);
    fit.min = low;
  } else {
    const V absmax = extreme(x, kGroupSize);
    fit.scale[0] = type == kQ8_0 ? math::abs(absmax) / V(127) : absmax / V(float(-code_zero(type)));
  }
  fit.scale[0] = fit.scale[0] - nan_unless_finite;
  return fit;
}

// A group, ready to be laid out.
struct CodedGroup {
  u8 code[kGroupSize];
  u8 s[2], t, unused;
  u16 d, m;  // the block's
};

// NaN gives `low`.
BT_FN int to_code(float x, float low, float high) { return int(min(max(low, x), high)); }

// A row with a weight that is not finite gets a scale of NaN, and codes of 0.
BT_FN float int8_scale(float absmax) { return absmax / 127.0f + absmax * 0.0f; }
template <typename V>
BT_FN V int8_code(V x, V scale) {
  return math::select(scale > V(0), math::clamp(nearest(x / scale), V(-127), V(127)), V(0));
}

// Quantises group g of a block. `fits` holds (first half's scale, second half's scale, min) for each of the block's
// groups.
BT_FN void code_group(QType type, BT_LOCAL const float* x, BT_SHARED const float* fits, int g,
                      BT_SHARED CodedGroup& out) {
  const float zero = float(code_zero(type)), top = float((1 << code_bits(type)) - 1);
  float scale[2] = {fits[3 * g], fits[3 * g]}, group_min = fits[3 * g + 2], d = scale[0], m = group_min;
  if (type >= kQ4_K) {
    float largest = 0.0f, lowest = 0.0f;
    for (int i = 0; i < 16; ++i) {
      const float other = fits[i / 2 * 3 + i % 2];
      if (math::abs(other) > math::abs(largest) || other != other) largest = other;
      lowest = min(lowest, float(fits[i / 2 * 3 + 2]));
    }
    d = widen(to_f16(largest / (type == kQ6_K ? -128.0f : 63.0f)));
    m = widen(to_f16((0.0f - lowest) / 63.0f));
    BT_UNROLL
    for (int h = 0; h < 2; ++h) {
      const float ideal = nearest(ratio(float(fits[3 * g + (type == kQ6_K ? h : 0)]), d));
      const int s = type == kQ6_K ? to_code(ideal, -128.0f, 127.0f) : to_code(ideal, 0.0f, 63.0f);
      out.s[h] = u8(s);
      scale[h] = d * float(s);
    }
    const int t = to_code(nearest(ratio(-group_min, m)), 0.0f, 63.0f);
    out.t = u8(t);
    group_min = -m * float(t);
  }
  out.d = u16(to_f16(d));
  out.m = u16(to_f16(m));
  int codes[kGroupSize];
  BT_UNROLL
  for (int h = 0; h < 2; ++h) {
    const float inverse = ratio(1.0f, scale[h]);
    BT_UNROLL
    for (int i = 16 * h; i < 16 * h + 16; ++i) {
      const float steps = math::rounded_product(x[i] - group_min, inverse);
      // Q8_0 rounds halves away from zero, and the others upwards.
      const float half_step = math::from_bits((math::bits_of(steps) & 0x80000000u) | 0x3f000000u);
      codes[i] =
          type == kQ8_0 ? 128 + to_code(steps + half_step, -127.0f, 127.0f) : to_code(steps + (zero + 0.5f), 0.0f, top);
    }
  }
  BT_UNROLL
  for (int i = 0; i < kGroupSize; ++i) out.code[i] = u8(codes[i]);
}

// Byte i of the block that these groups make.
BT_FN u8 block_byte(QType type, BT_SHARED const CodedGroup* groups, int i) {
  const int d = i - d_at(type), code = i - codes_at(type), upper = i - upper_bits_at(type), scale = i - scales_at(type);
  if (d >= 0 && d < 2) return u8(groups[0].d >> 8 * d);
  if (has_min(type) && i < 4) return u8(groups[0].m >> 8 * (i - 2));
  int bits = 0;
  if (type == kQ8_0) {
    bits = groups[0].code[code] ^ 0x80;
  } else if (type < kQ4_K) {
    if (code >= 0) bits = (groups[0].code[code] & 15) | groups[0].code[code + 16] << 4;
    for (int j = 0; j < 8 && code < 0; ++j) bits |= (groups[0].code[8 * upper + j] >> 4) << j;
  } else if (type == kQ6_K) {
    if (upper < 0)
      bits = (groups[i / 64 * 4 + i / 32 % 2].code[i % 32] & 15) | groups[i / 64 * 4 + i / 32 % 2 + 2].code[i % 32]
                                                                       << 4;
    for (int j = 0; j < 4 && upper >= 0 && scale < 0; ++j)
      bits |= (groups[upper / 32 * 4 + j].code[upper % 32] >> 4) << 2 * j;
    if (scale >= 0) bits = groups[scale / 2].s[scale % 2];
  } else if (code >= 0) {
    bits = (groups[code / 32 * 2].code[code % 32] & 15) | groups[code / 32 * 2 + 1].code[code % 32] << 4;
  } else if (upper >= 0) {
    for (int j = 0; j < 8; ++j) bits |= (groups[j].code[upper] >> 4) << j;
  } else {
    BT_SHARED const CodedGroup &early = groups[scale % 4], &late = groups[scale % 4 + 4];
    bits = scale < 4   ? early.s[0] | (late.s[0] >> 4) << 6
           : scale < 8 ? early.t | (late.t >> 4) << 6
                       : (late.s[0] & 15) | late.t << 4;
  }
  return u8(bits);
}

}  // namespace bt
