// Choosing a block's scales and codes, for the CPU and the GPU alike. The search is written for a V whose lanes are
// different groups. A GPU compiler may fuse its sums, and so settle a near tie between two grids the other way.
#pragma once
#include "common/vec_math.h"
#include "ops/quant/decoder.h"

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

// A group's ideal scale and min, for each half. A weight that is not finite makes the first scale NaN.
template <typename V>
struct Fit {
  V scale[2], min[2];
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

// The least-squares scale of the best codes so far, and what it takes off the squared error.
template <typename V>
struct Best {
  V scale, min, gain;
};

template <typename V>
BT_FN Best<V> better(Best<V> a, Best<V> b) {
  return {math::select(b.gain > a.gain, b.scale, a.scale), math::select(b.gain > a.gain, b.min, a.min),
          math::select(b.gain > a.gain, b.gain, a.gain)};
}

// For 16 values, with codes from -zero to zero - 1.
template <typename V>
BT_FN V search_scale(BT_LOCAL const V* x, float zero) {
  const V absmax = extreme(x, 16);
  Best<V> best = {V(0), V(0), V(0)};
  for (int grid = 0; grid < kGrids; ++grid) {
    const V inverse = ratio(V(-zero - grid_offset(grid)), absmax);
    V xq = V(0), qq = V(0);
    BT_UNROLL
    for (int i = 0; i < 16; ++i) {
      const V q = math::clamp(nearest(x[i] * inverse), V(-zero), V(zero - 1.0f));
      xq = xq + x[i] * q;
      qq = qq + q * q;
    }
    best = better(best, Best<V>{ratio(xq, qq), V(0), ratio(xq, qq) * xq});
  }
  return best.scale;
}

// The format cannot store a positive min. Each grid starts at the lowest value. A two-bit grid is so coarse that it is
// better off within the values, so its fit is made again from where the last one put it.
template <int kCount, typename V>
BT_FN Best<V> search_scale_and_min(BT_LOCAL const V* x, float top) {
  V low = V(0), high = x[0], sum = V(0);
  BT_UNROLL
  for (int i = 0; i < kCount; ++i) {
    low = math::select(x[i] < low, x[i], low);
    high = math::select(x[i] > high, x[i], high);
    sum = sum + x[i];
  }
  Best<V> best = {(high - low) / V(top), low, V(0)};
  for (int grid = 0; grid < kGrids + (top < 4.0f ? 2 : 0); ++grid) {
    const V inverse = grid < kGrids ? ratio(V(top + grid_offset(grid)), high - low) : ratio(V(1), best.scale);
    const V origin = grid < kGrids ? low : best.min;
    V q1 = V(0), qq = V(0), xq = V(0);
    BT_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const V q = math::clamp(nearest((x[i] - origin) * inverse), V(0), V(top));
      q1 = q1 + q;
      qq = qq + q * q;
      xq = xq + x[i] * q;
    }
    const V determinant = V(kCount) * qq - q1 * q1, free_min = ratio(qq * sum - q1 * xq, determinant);
    const V group_min = math::select(free_min < V(0), free_min, V(0)), scale = ratio(xq - group_min * q1, qq);
    best = better(best, Best<V>{scale, group_min, scale * xq + group_min * sum});
  }
  return best;
}

// Of the types whose nibbles pick levels: IQ4's ascend, and so do MXFP4's first eight, which are its magnitudes.
BT_FN constexpr int level_count(QType type) { return type == kMXFP4 ? 8 : 16; }
BT_FN constexpr float level(QType type, int i) {
  return float(int(levels_of(type).word[i / 4] >> i % 4 * 8 & 255) - format_of(type).zero);
}

// The level nearest to x, or its index.
template <QType kType, bool kIndex, typename V>
BT_FN V nearest_level(V x) {
  V found = V(kIndex ? 0.0f : level(kType, 0));
  BT_UNROLL
  for (int i = 1; i < 16; ++i) {
    if (i >= level_count(kType)) break;
    const float midpoint = (level(kType, i - 1) + level(kType, i)) / 2.0f;
    found = math::select(x > V(midpoint), V(kIndex ? float(i) : level(kType, i)), found);
  }
  return found;
}

// IQ4's levels are uneven, so the extreme value is tried around either end of them.
BT_CONST int kLevelGrids = 12;
BT_FN float level_grid(int i) { return (i % 2 ? 113.0f : -127.0f) * (0.85f + 0.06f * float(i / 2)); }

template <typename V>
BT_FN V search_levels(BT_LOCAL const V* x) {
  const V absmax = extreme(x, kGroupSize);
  Best<V> best = {V(0), V(0), V(0)};
  for (int grid = 0; grid < kLevelGrids + 1; ++grid) {
    const V inverse = grid < kLevelGrids ? ratio(V(level_grid(grid)), absmax) : ratio(V(1), best.scale);
    V xq = V(0), qq = V(0);
    BT_UNROLL
    for (int i = 0; i < kGroupSize; ++i) {
      const V q = nearest_level<kIQ4_NL, false>(x[i] * inverse);
      xq = xq + x[i] * q;
      qq = qq + q * q;
    }
    best = better(best, Best<V>{xq / qq, V(0), xq / qq * xq});
  }
  return math::select(absmax == V(0), V(0), best.scale);
}

// MXFP4's scale is a power of two: the one that takes the largest value to between 8 and 16, or twice that, which does
// not clip it to 12. `binade` is the power of two below the largest value.
BT_FN float search_exponent(BT_LOCAL const float* x, float binade) {
  const float fine = binade / 8.0f;
  float advantage = 0.0f;
  BT_UNROLL
  for (int i = 0; i < kGroupSize; ++i) {
    const float steps = math::abs(x[i]) * (1.0f / fine);
    const float of_fine = steps - nearest_level<kMXFP4, false>(steps);
    const float of_coarse = steps - 2.0f * nearest_level<kMXFP4, false>(steps / 2.0f);
    advantage += of_fine * of_fine - of_coarse * of_coarse;
  }
  return advantage > 0.0f && binade < 1.7e38f ? 2.0f * fine : fine;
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
  const BlockFormat format = format_of(type);
  const float top = float(format.top), zero = float(format.zero);
  Fit<V> fit = {{V(0), V(0)}, {V(0), V(0)}};
  if (type == kQ3_K || type == kQ6_K) {
    fit.scale[0] = search_scale(x, zero);
    fit.scale[1] = search_scale(x + 16, zero);
  } else if (type == kQ2_K) {
    const Best<V> first = search_scale_and_min<16>(x, top), second = search_scale_and_min<16>(x + 16, top);
    fit = {{first.scale, second.scale}, {first.min, second.min}};
  } else if (type == kQ4_K || type == kQ5_K) {
    const Best<V> best = search_scale_and_min<kGroupSize>(x, top);
    fit.scale[0] = best.scale;
    fit.min[0] = best.min;
  } else if (type == kIQ4_NL || type == kIQ4_XS) {
    fit.scale[0] = search_levels(x);
  } else if (format.has_min) {
    fit.scale[0] = (high - low) / V(top);
    fit.min[0] = low;
  } else {
    // MXFP4 keeps the largest magnitude, for search_exponent.
    const V absmax = extreme(x, kGroupSize);
    fit.scale[0] = type == kMXFP4 ? math::abs(absmax) : type == kQ8_0 ? math::abs(absmax) / V(127) : absmax / V(-zero);
  }
  fit.scale[0] = fit.scale[0] - nan_unless_finite;
  if (format.scales == 1) fit = {{fit.scale[0], fit.scale[0]}, {fit.min[0], fit.min[0]}};
  return fit;
}

// A group, ready to be laid out.
struct CodedGroup {
  u8 code[kGroupSize];
  u8 s[2], t[2];
  u16 d, m;  // the block's; MXFP4's exponent is its d
};

// NaN gives `low`.
BT_FN int to_code(float x, float low, float high) { return int(min(max(low, x), high)); }

// A row with a weight that is not finite gets a scale of NaN, and codes of 0.
BT_FN float int8_scale(float absmax) { return absmax / 127.0f + absmax * 0.0f; }
template <typename V>
BT_FN V int8_code(V x, V scale) {
  return math::select(scale > V(0), math::clamp(nearest(x / scale), V(-127), V(127)), V(0));
}

// Rounds the scales and mins of group g to multiples of its block's d and m.
BT_FN Fit<float> code_scales(QType type, BT_SHARED const Fit<float>* fits, int g, BT_SHARED CodedGroup& out) {
  // The s that the block's largest scale gets. A negative one starts a signed range.
  const float end = type == kQ2_K ? 15.0f : type == kQ4_K || type == kQ5_K ? 63.0f : type == kQ6_K ? -128.0f : -32.0f;
  float largest = 0.0f, lowest = 0.0f;
  for (int i = 0; i < 16; ++i) {
    const float other = fits[i / 2].scale[i % 2];
    if (math::abs(other) > math::abs(largest) || other != other) largest = other;
    lowest = min(lowest, float(fits[i / 2].min[i % 2]));
  }
  const float d = widen(to_f16(largest / end)), m = widen(to_f16((0.0f - lowest) / math::abs(end)));
  out.d = u16(to_f16(d));
  out.m = u16(to_f16(m));
  Fit<float> coded;
  BT_UNROLL
  for (int h = 0; h < 2; ++h) {
    const int s = to_code(nearest(ratio(float(fits[g].scale[h]), d)), min(end, 0.0f), max(end, -end - 1.0f));
    const int t = to_code(nearest(ratio(-fits[g].min[h], m)), 0.0f, math::abs(end));
    out.s[h] = u8(type == kQ3_K || type == kIQ4_XS ? s + 32 : s);
    out.t[h] = u8(t);
    coded.scale[h] = d * float(s);
    coded.min[h] = -m * float(t);
  }
  return coded;
}

// A value's code, from how many steps of the scale it is above the min.
BT_FN int code_of(QType type, float steps) {
  if (type == kIQ4_NL || type == kIQ4_XS) return int(nearest_level<kIQ4_NL, true>(steps));
  if (type == kMXFP4) {
    const int magnitude = int(nearest_level<kMXFP4, true>(math::abs(steps)));
    return steps < 0.0f && magnitude > 0 ? magnitude + 8 : magnitude;
  }
  // Q8_0 rounds halves away from zero, and the others upwards.
  const float half_step = math::from_bits((math::bits_of(steps) & 0x80000000u) | 0x3f000000u);
  if (type == kQ8_0) return 128 + to_code(steps + half_step, -127.0f, 127.0f);
  return to_code(steps + (float(format_of(type).zero) + 0.5f), 0.0f, float(format_of(type).top));
}

// Quantises group g of a block, given the fits of all its groups.
BT_FN void code_group(QType type, BT_LOCAL const float* x, BT_SHARED const Fit<float>* fits, int g,
                      BT_SHARED CodedGroup& out) {
  Fit<float> fit = {{fits[g].scale[0], fits[g].scale[1]}, {fits[g].min[0], fits[g].min[1]}};
  // MXFP4 has no NaN. A block that is not finite gets the largest scale and code, whose product is infinite.
  const bool infinite = type == kMXFP4 && fit.scale[0] != fit.scale[0];
  if (block_groups(type) > 1) {
    fit = code_scales(type, fits, g, out);
  } else if (type == kMXFP4) {
    const float binade = math::from_bits(max(math::bits_of(fit.scale[0]) & 0x7f800000u, 4u << 23));
    fit.scale[0] = fit.scale[1] = search_exponent(x, binade);
    out.d = u16(infinite ? 255 : (math::bits_of(fit.scale[0]) >> 23) + 1);
  } else {
    out.d = u16(to_f16(fit.scale[0]));
    out.m = u16(to_f16(fit.min[0]));
    if (type == kIQ4_NL) fit.scale[0] = fit.scale[1] = widen(to_f16(fit.scale[0]));
  }
  int codes[kGroupSize];
  BT_UNROLL
  for (int h = 0; h < 2; ++h) {
    const float inverse = ratio(1.0f, fit.scale[h]);
    BT_UNROLL
    for (int i = 16 * h; i < 16 * h + 16; ++i)
      codes[i] = infinite ? 7 : code_of(type, math::rounded_product(x[i] - fit.min[h], inverse));
  }
  BT_UNROLL
  for (int i = 0; i < kGroupSize; ++i) out.code[i] = u8(codes[i]);
}

// Byte i of a part in which each 32 bytes hold a field of `bits` bits, from bit `from` on, of the codes of as many
// groups as fit.
BT_FN int fields_of_groups(BT_SHARED const CodedGroup* groups, int i, int from, int bits) {
  int byte = 0;
  for (int j = 0; j < 8 / bits; ++j)
    byte |= (groups[i / 32 * (8 / bits) + j].code[i % 32] >> from & ((1 << bits) - 1)) << j * bits;
  return byte;
}

// Byte i of a part in which each 16 bytes hold the low nibbles of a group.
BT_FN int nibbles_of_group(BT_SHARED const CodedGroup* groups, int i) {
  return (groups[i / 16].code[i % 16] & 15) | groups[i / 16].code[i % 16 + 16] << 4;
}

// The s of half j of the block.
BT_FN int s_of_half(BT_SHARED const CodedGroup* groups, int j) { return groups[j / 2].s[j % 2]; }

// Byte i of the block that these groups make, in its low eight bits.
BT_FN int block_byte(QType type, BT_SHARED const CodedGroup* groups, int i) {
  const BlockFormat format = format_of(type);
  const int d_at = type == kQ2_K ? 80 : type == kQ3_K || type == kQ6_K ? format.bytes - 2 : 0;
  const int factors = type == kMXFP4 ? 1 : format.has_min ? 4 : 2;
  if (i >= d_at && i < d_at + factors) return (i < d_at + 2 ? groups[0].d : groups[0].m) >> i % 2 * 8;
  int byte = 0;
  switch (type) {
    case kQ8_0: return groups[0].code[i - 2] ^ 0x80;
    case kQ2_K:
      return i < 16 ? s_of_half(groups, i) | groups[i / 2].t[i % 2] << 4 : fields_of_groups(groups, i - 16, 0, 2);
    case kQ3_K:
      if (i < 96) return i < 32 ? fields_of_groups(groups, i, 2, 1) : fields_of_groups(groups, i - 32, 0, 2);
      if (i < 104) return (s_of_half(groups, i - 96) & 15) | s_of_half(groups, i - 88) << 4;
      for (int j = 0; j < 4; ++j) byte |= s_of_half(groups, i - 104 + 4 * j) >> 4 << 2 * j;
      return byte;
    case kQ4_K:
    case kQ5_K: {
      if (i >= format.bytes - 128) return fields_of_groups(groups, i - (format.bytes - 128), 0, 4);
      if (i >= 16) return fields_of_groups(groups, i - 16, 4, 1);
      BT_SHARED const CodedGroup &early = groups[i % 4], &late = groups[i % 4 + 4];
      if (i >= 12) return (late.s[0] & 15) | late.t[0] << 4;
      return i < 8 ? early.s[0] | late.s[0] >> 4 << 6 : early.t[0] | late.t[0] >> 4 << 6;
    }
    case kQ6_K:
      if (i >= 128) return i < 192 ? fields_of_groups(groups, i - 128, 4, 2) : s_of_half(groups, i - 192);
      return (groups[i / 64 * 4 + i / 32 % 2].code[i % 32] & 15) | groups[i / 64 * 4 + i / 32 % 2 + 2].code[i % 32]
                                                                       << 4;
    case kIQ4_XS:
      if (i >= 8) return nibbles_of_group(groups, i - 8);
      if (i >= 4) return (groups[2 * (i - 4)].s[0] & 15) | groups[2 * (i - 4) + 1].s[0] << 4;
      for (int j = 0; j < 4; ++j) byte |= groups[4 * (i - 2) + j].s[0] >> 4 << 2 * j;
      return byte;
    default:
      if (i >= format.codes_at) return nibbles_of_group(groups, i - format.codes_at);
      for (int j = 0; j < 8; ++j) byte |= groups[0].code[8 * (i - factors) + j] >> 4 << j;
      return byte;
  }
}

}  // namespace bt
