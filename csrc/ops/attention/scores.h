// What the GPU's forward and backward share: the keys of their tiles, and the way from dot products to scores.
#pragma once
#include "common/philox.h"
#include "gpu/element.h"
#include "gpu/tile.h"
#include "ops/attention/flash_mask_gpu.h"

namespace bt {
namespace gpu {

// Tells the compiler that a checked sequence's numbers fit in 32 bits, which halves their registers.
BT_FN Head narrowed(Head h) {
  return {int(h.b), int(h.first_query), int(h.first_key), int(h.queries), int(h.keys), h.index};
}

// For the work that few steps do, or that comes after the last.
BT_FN Place afresh(Place at) {
  at.rank = afresh(at.rank) & 255;
  return at;
}

// Up to 128 keys of a tensor like k. Those that no row sees may hold NaN, so they are left out.
struct KeyRows {
  i64 start, stride;
  u64 seen, seen_later;  // a bit for each of the first 64, and of the next
};

BT_FN KeyRows key_rows(BT_CONSTANT Operand& t, Head h, int first, u64 seen, u64 seen_later = 0) {
  return {key_offset(t, h, first), t.stride[1], seen, seen_later};
}

BT_FN i64 row_start(KeyRows rows, int i) { return rows.start + i * rows.stride; }
BT_FN i64 distance(KeyRows rows, int, int count) { return count * rows.stride; }
BT_FN bool has_row(KeyRows rows, int top, int i) {
  return (u32((top < 64 ? rows.seen : rows.seen_later) >> (top & 32)) >> i & 1u << (top & 31)) != 0;
}

// Up to 32 keys of a paged cache. Each lane looks one up, and tells the others where it starts.
struct PagedRows {
  i64 own_start;
  u32 seen;
};

BT_FN PagedRows paged_rows(Place at, BT_CONSTANT AttentionParams& p, AttentionInputs in, BT_CONSTANT Operand& t, Head h,
                           int first, u32 seen) {
  if ((seen >> lane_of(at) & 1) == 0) return {0, seen};
  const Slot slot = slot_of(p.pages, in.block_table, h.b, u32(first + lane_of(at)));
  return {offset(t, slot.block, slot.row, h.index), seen};
}

BT_FN i64 row_start(PagedRows rows, int i) {
  const u32 low = shuffle_bits(u32(rows.own_start), i & (kWarp - 1));
  return i64(u64(shuffle_bits(u32(u64(rows.own_start) >> 32), i & (kWarp - 1))) << 32 | low);
}
BT_FN i64 distance(PagedRows rows, int i, int count) {
  const i64 from = row_start(rows, i);
  return row_start(rows, i + count) - from;
}
BT_FN bool has_row(PagedRows rows, int top, int i) { return (rows.seen >> i & 1u << top) != 0; }

// Bit i is set where first + i is from `begin` up to `end`.
BT_FN u64 bits_between(int begin, int end, int first) {
  const int low = max(begin - first, 0), high = min(end - first, 64);
  return low < high ? ~u64(0) >> (64 - (high - low)) << low : 0;
}

// Each gives a bit for each of eight keys of a row, from a multiple of eight.
struct KeptByMask {
  static BT_FN u32 eight_keys(BT_CONSTANT AttentionParams& p, AttentionInputs in, Head h, int row, int key) {
    const i64 start = score_offset(p, p.mask, h, row, 0);
    u32 kept = 0;
    BT_UNROLL
    for (int i = 0; i < 8; ++i)
      kept |= u32(read_stored<int, b8>(in.mask, start + min(key + i, int(h.keys) - 1) * p.mask.step)) << i;
    return kept;
  }
};

struct KeptByDropout {
  static BT_FN u32 eight_keys(BT_CONSTANT AttentionParams& p, AttentionInputs in, Head h, int row, int key) {
    const u64 first = u64(row_number(p, h, row)) * u64(p.dropout_pitch / 4) + u64(key / 4);
    u32 kept = 0;
    BT_ROLLED
    for (int block = 0; block < 2; ++block) {
      const PhiloxBlock words = stream_block(u64(in.rng[0]), u64(in.rng[1]), first + block);
      BT_UNROLL
      for (int i = 0; i < 4; ++i) kept |= u32(words.word[i] >> 8 >= p.dropout_bits) << (4 * block + i);
    }
    return kept;
  }
};

BT_FN Sums kept_or(float otherwise, u32 kept, Sums f) {
  BT_UNROLL
  for (int e = 0; e < kLaneElements; ++e) f.v[e] = kept >> e & 1 ? f.v[e] : otherwise;
  return f;
}

struct ScorePlace {
  int head, query, key;  // the head is one of q's
};

BT_FN i64 score_offset(BT_CONSTANT Operand& t, Head h, ScorePlace at) {
  return offset(t, h.b, at.head, at.query) + at.key * t.step;
}

// A warp's scores, as kDown by kAcross fragments. Rows run down them and keys across, or with kKeysDown the keys run
// down and one head's queries across.
template <bool kKeysDown, int kDown, int kAcross>
struct Scores {
  BT_CONST int kCount = kDown * kAcross * kLaneElements;
  Sums f[kDown * kAcross];
  int first_row, first_key;

  // The lane's i-th score, and where it lies.
  static BT_FN BT_LOCAL float& nth(BT_LOCAL Scores& s, int i) { return s.f[i / kLaneElements].v[i % kLaneElements]; }
  static BT_FN int down(Place at, int i) {
    return fragment_row(at) + (i / kLaneElements / kAcross * kFragment + rows_down(i % kLaneElements));
  }
  static BT_FN int across(Place at, int i) {
    return fragment_column(at) + (i / kLaneElements % kAcross * kFragment + columns_along(i % kLaneElements));
  }
  static BT_FN int row_step(BT_CONSTANT AttentionParams& p) { return kKeysDown ? p.group : 1; }
  static BT_FN int row_of(Place at, BT_CONSTANT AttentionParams& p, BT_LOCAL const Scores& s, int i) {
    return s.first_row + row_step(p) * (kKeysDown ? across(at, i) : down(at, i));
  }
  static BT_FN int key_of(Place at, BT_LOCAL const Scores& s, int i) {
    return s.first_key + (kKeysDown ? down(at, i) : across(at, i));
  }

  // Bit i is Kept's answer for the lane's i-th score. Each lane works out eight of a fragment's, and they trade them.
  template <typename Kept>
  static BT_FN u64 kept_by(Place at, BT_CONSTANT AttentionParams& p, AttentionInputs in, Head h,
                           BT_LOCAL const Scores& s) {
    u64 kept = 0;
    BT_ROLLED
    for (int n = 0; n < kDown * kAcross; ++n) {
      const int top = n / kAcross * kFragment, left = n % kAcross * kFragment;
      const int row =
          min(s.first_row + row_step(p) * ((kKeysDown ? left : top) + (at.rank & 15)), int(h.queries) * p.group - 1);
      const u32 offered = Kept::eight_keys(p, in, h, row, s.first_key + (kKeysDown ? top : left) + (at.rank >> 1 & 8));
      u32 own = 0;
      BT_UNROLL
      for (int e = 0; e < kLaneElements; ++e) {
        const int r = kKeysDown ? across(at, e) : down(at, e), k = kKeysDown ? down(at, e) : across(at, e);
        own |= (shuffle_bits(offered, r + 2 * (k & 8)) >> (k & 7) & 1) << e;
      }
      kept |= u64(own) << n * kLaneElements;
    }
    return kept;
  }

  // Scales the dot products, and caps them.
  static BT_FN void scale(BT_CONSTANT AttentionParams& p, BT_LOCAL Scores& s) {
    BT_UNROLL
    for (int i = 0; i < kCount; ++i) nth(s, i) = math::rounded_product(nth(s, i), p.scale.value);
    if (p.softcap.value == 0.0f) return;
    const float inverse = quick_reciprocal(p.softcap.value);
    BT_UNROLL
    for (int i = 0; i < kCount; ++i)
      nth(s, i) = math::rounded_product(p.softcap.value, math::tanh(nth(s, i) * inverse));
  }

  // A score past the last query or key stands for that one.
  static BT_FN ScorePlace place_of(Place at, BT_CONSTANT AttentionParams& p, Head h, BT_LOCAL const Scores& s, int i) {
    const u32 row = kKeysDown ? s.first_row : row_of(at, p, s, i), query = row / u32(p.group);
    return {h.index * p.group + int(row - query * p.group),
            min(int(query) + (kKeysDown ? across(at, i) : 0), int(h.queries) - 1),
            min(key_of(at, s, i), int(h.keys) - 1)};
  }

  static BT_FN void add_biases(Place at, BT_CONSTANT AttentionParams& p, AttentionInputs in, Head h,
                               BT_LOCAL Scores& s) {
    if (p.grid_w > 0) {
      at = afresh(at);
      BT_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const ScorePlace own = place_of(at, p, h, s, i);
        BT_GLOBAL const float* terms = (BT_GLOBAL const float*)in.bias + offset(p.bias, h.b, own.head, own.query);
        nth(s, i) += read_stored<float, float>(terms, vertical_term(p, own.query, u32(own.key) / u32(p.grid_w))) +
                     read_stored<float, float>(terms, horizontal_term(p, own.query, u32(own.key) % u32(p.grid_w)));
      }
    } else if (p.bias.dtype != kAbsent) {
      at = afresh(at);
      BT_UNROLL
      for (int i = 0; i < kCount; ++i)
        nth(s, i) += read_float(in.bias, p.bias.dtype, score_offset(p.bias, h, place_of(at, p, h, s, i)));
    }
    if (p.slopes.dtype == kAbsent) return;
    at = afresh(at);
    BT_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const ScorePlace own = place_of(at, p, h, s, i);
      const float slope = in.slopes[offset(p.slopes, h.b) + own.head * p.slopes.step];
      nth(s, i) = math::fma(-slope, math::abs(float(own.query + int(h.keys - h.queries) - own.key)), nth(s, i));
    }
  }

  // Makes -inf of the scores outside the window, or past the end of what runs across.
  static BT_FN void hide_outside_window(Place at, BT_CONSTANT AttentionParams& p, Head h, BT_LOCAL Scores& s) {
    BT_UNROLL
    for (int line = 0; line < 2 * kDown; ++line) {
      const int first = line / 2 * kAcross * kLaneElements + line % 2 * 2;
      const int row = row_of(at, p, s, first), key = key_of(at, s, first);
      const Range seen = kKeysDown ? seeing_rows(p, h, key, key) : visible_keys(p, h, row, row);
      const int begin = int(seen.begin) - (kKeysDown ? row : key);
      const u32 count = kKeysDown && key >= h.keys ? 0 : u32(seen.end - seen.begin);
      BT_UNROLL
      for (int j = 0; j < 4 * kAcross; ++j) {
        BT_LOCAL float& score = nth(s, first + j / 2 * 4 + j % 2);
        score = u32((j / 2 * 8 + j % 2) * row_step(p) - begin) < count ? score : -math::infinity();
      }
    }
  }

  static BT_FN void hide_masked(Place at, BT_CONSTANT AttentionParams& p, AttentionInputs in, Head h,
                                BT_LOCAL Scores& s) {
    const u64 kept = kept_by<KeptByMask>(at, p, in, h, s);
    BT_UNROLL
    for (int n = 0; n < kDown * kAcross; ++n)
      s.f[n] = kept_or(-math::infinity(), u32(kept >> n * kLaneElements), s.f[n]);
  }
};

}  // namespace gpu
}  // namespace bt
