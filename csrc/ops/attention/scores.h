// What turns a lane's dot products into scores, for the tiled GPU kernels, forward and backward.
#pragma once
#include "common/philox.h"
#include "ops/attention/panels.h"

namespace bt {
namespace gpu {

// Even a sequence with no lines has a block, which checks its bounds.
BT_FN i64 line_blocks(i64 lines) { return max(ceil_div(lines, kResidentLines), i64(1)); }

// A block's share of a kernel that owns rows.
struct RowWork {
  Head h;
  Range reach;
  int first, count, first_feature;
};

// The last rows see the most keys, and go first.
BT_FN RowWork row_work(Place at, BT_CONSTANT AttentionParams& p, AttentionInputs in, int size, int features) {
  const i64 blocks = line_blocks(p.queries * p.group);
  i64 b = at.block;
  const int first_feature = int(pop_index(b, ceil_div(size, features))) * features;
  const int first = int(blocks - 1 - pop_index(b, blocks)) * kResidentLines;
  const i64 index = pop_index(b, p.kv_heads);
  const Head h = checked_head(at, p, in, b, index);
  const int count = int(min(h.queries * p.group - first, i64(kResidentLines)));
  return {h, visible_keys(p, h, first, first + max(count, 1) - 1), first, count, first_feature};
}

// Where a lane's cells lie: from this row and key on, along the keys, or with kDown along the rows.
template <bool kDown>
struct ScoreRun {
  int row;
  i64 key;
  u32 visible;  // bit j for cell j
};

template <bool kDown>
BT_FN ScoreRun<kDown> score_run_at(BT_CONSTANT AttentionParams& p, AttentionInputs in, Head h, int row, i64 key) {
  u32 visible = 0;
  if (row < h.queries * p.group && key < h.keys)
    visible = u32(kDown ? bits_in(seeing_rows(p, h, key, key), row, kTile)
                        : bits_in(visible_keys(p, h, row, row), key, kTile));
  for (int j = 0; p.mask.dtype != kAbsent && visible >> j; ++j) {
    if (visible >> j & 1 && !is_kept(p, in, h, row + kDown * j, key + !kDown * j)) visible ^= 1u << j;
  }
  return {row, key, visible};
}

struct AnyOf {
  static BT_FN u64 combine(u64 a, u64 b) { return a | b; }
};

// A bit for each streamed line that any line of the block sees. With no mask those are the ones in reach, and the
// threads need not communicate.
BT_FN u64 seen_streamed(Place at, BT_CONSTANT AttentionParams& p, BT_SHARED u64* slots, u32 visible, Range reach,
                        i64 first) {
  if (p.mask.dtype == kAbsent) return bits_in(reach, first, kStreamedLines);
  return reduce_block<AnyOf, kPanelThreads>(at, slots, u64(visible) << first_streamed(at));
}

BT_FN Cells capped(BT_CONSTANT AttentionParams& p, Cells cells) {
  BT_UNROLL
  for (int j = 0; j < kTile; ++j) cells.v[j] *= p.scale.value;
  if (p.softcap.value > 0.0f) {
    BT_UNROLL
    for (int j = 0; j < kTile; ++j) cells.v[j] = p.softcap.value * math::tanh(cells.v[j] / p.softcap.value);
  }
  return cells;
}

// Adds the biases, and hides what is not visible. The biases go through `staging`, so that their loop need not unroll.
template <bool kDown>
BT_FN Cells biased(BT_CONSTANT AttentionParams& p, AttentionInputs in, Head h, ScoreRun<kDown> s, Cells cells,
                   BT_SHARED float* staging) {
  if (has_bias(p)) {
    for (int j = 0; s.visible >> j; ++j) {
      if (!(s.visible >> j & 1)) continue;
      const int row = s.row + kDown * j;
      const i64 key = s.key + !kDown * j;
      if (p.grid_w == 0) {
        staging[j] = bias_of(p, in, h, row, key);
      } else {
        BT_GLOBAL const float* terms = (BT_GLOBAL const float*)in.bias + score_offset(p, p.bias, h, row, 0);
        staging[j] =
            terms[vertical_term(p, row, int(key) / p.grid_w)] + terms[horizontal_term(p, row, int(key) % p.grid_w)];
      }
    }
    BT_UNROLL
    for (int j = 0; j < kTile; ++j) cells.v[j] += staging[j];
  }
  BT_UNROLL
  for (int j = 0; j < kTile; ++j) cells.v[j] = s.visible >> j & 1 ? cells.v[j] : -math::infinity();
  return cells;
}

// Bit j is set where dropout keeps cell j. Along the keys, a run starts at a multiple of four.
template <bool kDown>
BT_FN u32 dropout_mask(BT_CONSTANT AttentionParams& p, AttentionInputs in, Head h, ScoreRun<kDown> s) {
  u32 kept = 0;
  for (int j = 0; s.visible >> j; j += kDown ? 1 : 4) {
    const u64 block = u64(row_number(p, h, s.row + kDown * j)) * u64(p.dropout_pitch / 4) + u64(s.key + !kDown * j) / 4;
    const PhiloxBlock words = stream_block(u64(in.rng[0]), u64(in.rng[1]), block);
    u32 four = 0;
    BT_UNROLL
    for (int w = 0; w < 4; ++w) four |= u32(words.word[w] >> 8 >= p.dropout_bits) << w;
    kept |= (kDown ? four >> (s.key & 3) & 1 : four) << j;
  }
  return kept;
}

BT_FN Cells apply_dropout(BT_CONSTANT AttentionParams& p, u32 kept, Cells cells) {
  BT_UNROLL
  for (int j = 0; j < kTile; ++j) cells.v[j] *= kept >> j & 1 ? p.kept_factor.value : 0.0f;
  return cells;
}

}  // namespace gpu
}  // namespace bt
