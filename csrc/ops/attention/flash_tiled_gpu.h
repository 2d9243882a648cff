// The forward, for prefill and decoding alike. Scores and weights stay in the registers, and the next tile arrives
// while one is multiplied. With one stage the values arrive during the keys' product, and the next keys during the
// values'.
#pragma once
#include "ops/attention/flash_splits_gpu.h"
#include "ops/attention/scores.h"

namespace bt {
namespace gpu {

struct AttendParams {
  AttentionParams call;
  MaskSummary summary;
  // A score is `unit` times the number that the kernel holds for it, and `rate` is that times log2(e). `tanh_rate`
  // takes a dot product to the power of 2 from which a lean kernel finds its tanh.
  float unit, rate, tanh_rate;
};

// The rows of a tensor like q, from `first` on.
struct QueryRows {
  i64 start, query_stride, head_stride;
  u32 first, count, group;
};

BT_FN QueryRows query_rows(BT_CONSTANT AttentionParams& p, BT_CONSTANT Operand& t, Head h, int first) {
  return {row_offset(p, t, h, 0), t.stride[1], t.stride[2], u32(first), u32(h.queries * p.group), u32(p.group)};
}

BT_FN i64 row_start(QueryRows rows, int i) {
  const u32 row = rows.first + i, query = row / rows.group;
  return rows.start + query * rows.query_stride + (row - query * rows.group) * rows.head_stride;
}

BT_FN i64 distance(QueryRows rows, int i, int count) { return row_start(rows, i + count) - row_start(rows, i); }
BT_FN bool has_row(QueryRows rows, int top, int i) { return rows.first + i + top < rows.count; }

// The lean kernels find tanh from an exponential. That is off by up to 2e-7, which the softcap multiplies.
BT_CONST float kMaxLeanSoftcap = 256.0f;

// Whether a lean kernel can take the call. They have no registers to spare for biases, dropout, pages or operands that
// are not in aligned chunks, and scale a row's dot products only after they have found the largest.
BT_FN bool is_lean(BT_CONSTANT AttentionParams& p) {
  const bool adds = p.bias.dtype != kAbsent || p.slopes.dtype != kAbsent || p.dropout_bits > 0;
  const bool usual_scale = p.scale.value >= 1e-6f && p.scale.value <= 1e6f;
  const bool usual_softcap = p.softcap.value == 0.0f || (p.softcap.value >= 1.0f && p.softcap.value <= kMaxLeanSoftcap);
  const bool in_chunks = p.q.dtype == p.k.dtype && (p.head_size | p.value_size) % kPack == 0;
  return in_chunks && !adds && !is_paged(p.pages) && usual_scale && usual_softcap;
}

// A block owns kRows rows and kHead features of their result, and takes kKeys keys a step. Wider heads are multiplied
// in slices, and wider values shared among blocks. There are three regimes:
//
//   16 rows    for decoding: one warp, bound by reading the cache, with the time to keep its weights unrounded
//   64 rows    four warps with a band of 16 rows each
//   128 rows   lean: two bands a warp, which halves the loads from shared memory, and two stages
//
// With several splits it takes one share of the keys, and `out` is the states that MergeSplits reads.
template <typename T, int kHead, int kRows, int kKeys>
struct AttendTiled {
  typedef AttendParams Params;
  BT_CONST DType kFragments = DTypeOf<T>::value;
  BT_CONST bool kDecodes = kRows == 16, kLean = kRows == 128;
  BT_CONST int kRowsOfBlock = kRows, kThreads = kDecodes ? kWarp : 4 * kWarp, kBands = kLean ? 2 : 1;
  BT_CONST int kStages = kLean ? 2 : 1;
  BT_CONST int kSteps = kKeys / kFragment, kFeatures = kHead / kFragment;
  BT_CONST int kTerms = kDecodes && sizeof(T) == 2 ? 3 : 1;  // of a weight: three halves hold a float32
  // It is float32's kernel that converts a cache of another dtype than q's.
  BT_CONST int kInFlight = kLean ? kOnlyChunks : kDecodes && sizeof(T) == 4 ? 4 : 1;
  BT_CONST int kResidentBlocks = kDecodes ? 8 : kBands * kHead >= 128 || sizeof(T) == 4 ? 2 : 3;
  typedef Scores<false, kBands, kSteps> S;

  struct Operands {
    Tile<T, kRows, kHead> queries;
    Tile<T, kKeys, kHead> keys[kStages], values[kStages];
  };
  union Shared {
    Operands in;
    Tile<float, kRows, kHead> out;
  };

  // The online softmax of the lane's rows, two in each band.
  struct State {
    Sums sums[kBands][kFeatures];
    Sums totals[kBands];          // of the weights as they are rounded, so that those add up to exactly 1
    float max_score[2 * kBands];  // finite, so that a score of -inf has a weight of 0
  };

  // What a block works on.
  struct Work {
    Head h;
    int first_row, first_feature, split;
  };

  struct KeyTile {
    int first;
    u64 seen;     // a bit for each key that a row of the block sees
    bool masked;  // whether the mask hides any score
  };

  // Even a sequence with no rows has a block, which checks its bounds.
  static BT_FN int row_tiles(BT_CONSTANT AttentionParams& p) {
    return max(ceil_div(int(p.queries) * p.group, kRows), 1);
  }

  static BT_FN i64 blocks(BT_CONSTANT AttentionParams& p) {
    return p.batch * p.kv_heads * row_tiles(p) * ceil_div(p.value_size, kHead) * p.splits;
  }

  static BT_FN void set_rates(BT_LOCAL Params& params) {
    const float scale = params.call.scale.value, softcap = params.call.softcap.value;
    params.unit = !kLean ? 1.0f : softcap > 0.0f ? softcap : scale;
    params.rate = params.unit * kLog2e;
    params.tanh_rate = softcap > 0.0f ? 2.0f * kLog2e * scale / softcap : 0.0f;
  }

  // Blocks that read the same keys are neighbours. The last rows see the most, and go first.
  static BT_FN Work work_of(u32 block, BT_CONSTANT AttentionParams& p, AttentionInputs in) {
    const int first_feature = pop_index(block, ceil_div(p.value_size, kHead)) * kHead;
    const int tile = row_tiles(p) - 1 - pop_index(block, row_tiles(p));
    const int split = pop_index(block, p.splits), index = pop_index(block, p.kv_heads);
    return {head_of(p, in, block, index), tile * kRows, first_feature, split};
  }

  // The first tile from `first` on with a key to see, or one at or past `end`.
  static BT_FN KeyTile next_tile(BT_CONSTANT AttentionParams& p, BT_GLOBAL const i64* summary, int begin, int end,
                                 int first) {
    if (!has_mask(p)) return {first, bits_between(begin, end, first), false};
    for (; first < end; first += kKeys) {
      const u64 own = ~u64(0) >> (64 - kKeys), entry = u64(summary[first / kSummaryKeys]);
      const u64 later = kKeys > kSummaryKeys ? u64(summary[first / kSummaryKeys + 1]) : 0;
      const int shift = first & (kSummaryKeys - 1) & -kKeys;
      const u64 some = (u32(entry) | later << 32) >> shift, all = (entry >> 32 | later >> 32 << 32) >> shift;
      if (const u64 seen = some & own & bits_between(begin, end, first)) return {first, seen, (all & own) != own};
    }
    return {first, 0, false};
  }

  static BT_FN void fill_queries(Place at, BT_SHARED Operands& to, BT_CONSTANT AttentionParams& p, AttentionInputs in,
                                 Work w, int slice) {
    fill_tile<kThreads, kInFlight>(at, to.queries, TileSource{in.q, &p.q, p.head_size},
                                   query_rows(p, p.q, w.h, w.first_row), slice);
  }

  static BT_FN void fill_from_keys(Place at, BT_SHARED Tile<T, kKeys, kHead>& to, BT_CONSTANT AttentionParams& p,
                                   AttentionInputs in, Head h, KeyTile tile, TileSource from, int first_feature) {
    static_assert(kLean || kKeys <= kWarp, "a lane looks up each key of a paged cache");
    if (kLean || !is_paged(p.pages))
      return fill_tile<kThreads, kInFlight>(at, to, from, key_rows(*from.t, h, tile.first, tile.seen), first_feature);
    at = afresh(at);
    fill_tile<kThreads, kInFlight>(at, to, from, paged_rows(at, p, in, *from.t, h, tile.first, u32(tile.seen)),
                                   first_feature);
  }

  static BT_FN void fill_keys(Place at, BT_SHARED Operands& to, int stage, BT_CONSTANT AttentionParams& p,
                              AttentionInputs in, Work w, KeyTile tile, int slice) {
    fill_from_keys(at, to.keys[stage], p, in, w.h, tile, TileSource{in.k, &p.k, p.head_size}, slice);
  }

  static BT_FN void fill_values(Place at, BT_SHARED Operands& to, int stage, BT_CONSTANT AttentionParams& p,
                                AttentionInputs in, Work w, KeyTile tile) {
    fill_from_keys(at, to.values[stage], p, in, w.h, tile, TileSource{in.v, &p.v, p.value_size}, w.first_feature);
  }

  static BT_FN void multiply_keys(Place at, BT_SHARED Operands& in, int stage, BT_LOCAL S& scores) {
    BT_UNROLL
    for (int d = 0; d < kHead; d += kFragment) {
      Fragment<T> queries[kBands];
      BT_UNROLL
      for (int band = 0; band < kBands; ++band)
        queries[band] = load_left(at, from_row(in.queries, warp_of(at) * kBands * kFragment), band * kFragment, d);
      BT_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const RightFragment<T> keys = load_right_transposed(at, in.keys[stage], step * kFragment, d);
        BT_UNROLL
        for (int band = 0; band < kBands; ++band) mma(at, scores.f[band * kSteps + step], queries[band], keys);
      }
    }
  }

  static BT_FN void score(Place at, BT_CONSTANT Params& params, AttentionInputs in, Head h, BT_LOCAL S& scores) {
    BT_CONSTANT AttentionParams& p = params.call;
    if (!kLean) {
      S::scale(p, scores);
      S::add_biases(at, p, in, h, scores);
    } else if (p.softcap.value > 0.0f) {
      BT_UNROLL
      for (int i = 0; i < S::kCount; ++i)
        S::nth(scores, i) = 1.0f - 2.0f * quick_reciprocal(quick_exp2(S::nth(scores, i) * params.tanh_rate) + 1.0f);
    }
  }

  // Finds each row's new maximum, and rescales its running sums to that.
  static BT_FN void raise_maxima(BT_CONSTANT Params& params, BT_LOCAL State& state, BT_LOCAL S& scores) {
    float top[2 * kBands];
    BT_UNROLL
    for (int line = 0; line < 2 * kBands; ++line) {
      top[line] = state.max_score[line];
      BT_UNROLL
      for (int j = 0; j < 4 * kSteps; ++j)
        top[line] = max_number(top[line], scores.f[line / 2 * kSteps + j / 4].v[in_row(line % 2, j % 4)]);
    }
    BT_UNROLL
    for (int line = 0; line < 2 * kBands; ++line) top[line] = reduce_fragment_row<MaxNumber>(top[line]);
    BT_UNROLL
    for (int line = 0; line < 2 * kBands; ++line) {
      const float rescale = quick_exp2((state.max_score[line] - top[line]) * params.rate);
      state.max_score[line] = top[line];
      state.totals[line / 2].v[in_row(line % 2, 0)] *= rescale;
      BT_UNROLL
      for (int j = 0; j < 4 * kFeatures; ++j) state.sums[line / 2][j / 4].v[in_row(line % 2, j % 4)] *= rescale;
    }
  }

  // The maximum is subtracted first, and not within a multiply-add, so that its own weight is 1 however large it is.
  static BT_FN Sums weights_of(BT_CONSTANT Params& params, BT_LOCAL const State& state, int band, Sums scores) {
    BT_UNROLL
    for (int e = 0; e < kLaneElements; ++e)
      scores.v[e] = quick_exp2((scores.v[e] - state.max_score[2 * band + e / 2 % 2]) * params.rate);
    return scores;
  }

  static BT_FN void add_values(Place at, BT_CONSTANT Params& params, BT_SHARED Operands& in, int stage,
                               BT_LOCAL State& state, BT_LOCAL const S& scores, u64 kept) {
    BT_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      Sums weights;
      Fragment<T> terms[kBands * kTerms];
      BT_UNROLL
      for (int i = 0; i < kBands * kTerms; ++i) {
        if (i % kTerms == 0) weights = weights_of(params, state, i / kTerms, scores.f[i / kTerms * kSteps + step]);
        terms[i] = take_term(T(), weights);
        mma(at, state.totals[i / kTerms], terms[i], all_ones<T>());
        if (!kLean && params.call.dropout_bits > 0)
          terms[i] = rounded(T(), kept_or(0.0f, u32(kept >> step * kLaneElements), widened(terms[i])));
      }
      BT_UNROLL
      for (int d = 0; d < kFeatures; ++d) {
        const RightFragment<T> values = load_right(at, in.values[stage], step * kFragment, d * kFragment);
        BT_UNROLL
        for (int i = 0; i < kBands * kTerms; ++i) mma(at, state.sums[i / kTerms][d], terms[i], values);
      }
    }
  }

  // Writes each row's statistics, and leaves its result in the tile.
  static BT_FN void finish_rows(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& params, AttentionInputs in,
                                Work w, BT_LOCAL State& state, BT_GLOBAL float* states, BT_GLOBAL float* lse,
                                BT_GLOBAL float* statistics) {
    BT_CONSTANT AttentionParams& p = params.call;
    const Head h = w.h;
    const int top = warp_of(at) * kBands * kFragment;
    BT_UNROLL
    for (int line = 0; line < 2 * kBands; ++line) {
      const int band = line / 2, row = w.first_row + top + 8 * line + fragment_row(at);
      const float total = state.totals[band].v[in_row(line % 2, 0)];
      const float max_score = total == 0.0f ? kLowestFloat : math::rounded_product(state.max_score[line], params.unit);
      FinishedRow finished = {max_score, total, total == 0.0f ? 0.0f : 1.0f};
      if (p.splits == 1) finished = finish_row(p, in, h, row, max_score, total);
      const float factor = finished.factor * p.kept_factor.value;
      BT_UNROLL
      for (int j = 0; j < 4 * kFeatures; ++j) {
        BT_LOCAL float& sum = state.sums[band][j / 4].v[in_row(line % 2, j % 4)];
        sum = normalised(sum, factor);
      }
      if (w.first_feature > 0 || fragment_column(at) > 0 || row >= h.queries * p.group) continue;
      if (p.splits > 1) {
        BT_GLOBAL float* pair = states + state_offset(p, h, row, w.split) + state_size(p) - kPack;
        pair[0] = max_score;
        pair[1] = total;
        continue;
      }
      write_lse(p, h, row, finished, lse);
      if (!p.statistics) continue;
      statistics[2 * row_number(p, h, row)] = finished.max_score;
      statistics[2 * row_number(p, h, row) + 1] = inverse_of(finished.total);
    }
    BT_UNROLL
    for (int i = 0; i < kBands * kFeatures; ++i) {
      put_fragment(at, from_row(shared.out, top), i / kFeatures * kFragment, i % kFeatures * kFragment,
                   state.sums[i / kFeatures][i % kFeatures]);
    }
  }

  static BT_FN void store_rows(Place at, BT_SHARED Shared& shared, BT_CONSTANT AttentionParams& p, Work w,
                               BT_GLOBAL void* out, BT_GLOBAL void* remainder) {
    const Head h = w.h;
    BT_ROLLED
    for (int i = at.rank; i < kRows * kHead / kPack; i += kThreads) {
      const TileCell cell = nth_pack<kHead>(i);
      const int row = w.first_row + cell.row, column = w.first_feature + cell.column;
      if (row >= h.queries * p.group || column >= p.value_size) continue;
      Pack pack = take_pack(shared.out, cell.row, cell.column);
      const Span to = p.splits > 1 ? state_span(state_offset(p, h, row, w.split) + column)
                                   : span(p.out, row_offset(p, p.out, h, row), column, p.value_size);
      const RawPack result = round_to(to.dtype, pack);
      store_raw(out, to, result);
      if (!p.remainder) continue;
      const Pack kept = unpack(result, to.dtype);
      BT_UNROLL
      for (int j = 0; j < kPack; ++j) pack.v[j] -= kept.v[j];
      store(remainder, to, pack);
    }
  }

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& params, BT_ATTENTION_INPUTS,
                        BT_GLOBAL const i64* summary, BT_GLOBAL void* out, BT_GLOBAL float* lse,
                        BT_GLOBAL float* statistics, BT_GLOBAL void* remainder) {
    BT_CONSTANT AttentionParams& p = params.call;
    const AttentionInputs in = BT_GATHER_INPUTS;

    Work w = work_of(u32(at.block), p, in);
    if (!check_bounds(at, p, w.h)) return;
    const Head h = w.h = narrowed(w.h);
    const int last_row = min(w.first_row + kRows, int(h.queries) * p.group) - 1;
    if (last_row < w.first_row) return;
    summary = entries_of(summary, params.summary, h, w.first_row / kRows);

    // The split's share of the keys in reach, in whole tiles, and the keys that all the warp's rows see.
    const Range reach = visible_keys(p, h, w.first_row, last_row);
    const int begin = int(reach.begin), start = begin / kKeys * kKeys;
    const int share = round_up(ceil_div(int(reach.end) - start, p.splits), kKeys);
    const int end = reach.begin < reach.end ? min(start + (w.split + 1) * share, int(reach.end)) : 0;
    if (!kLean && is_paged(p.pages) && !check_pages(at, p, in, h, max(begin, start + w.split * share), end)) return;
    const int warp_row = w.first_row + warp_uniform(warp_of(at)) * kBands * kFragment;
    const Range common = visible_keys(p, h, min(warp_row + kBands * kFragment - 1, last_row), warp_row);

    State state = {};
    BT_UNROLL
    for (int line = 0; line < 2 * kBands; ++line) state.max_score[line] = kLowestFloat;
    const bool sliced = !kLean && p.head_size > kHead;
    KeyTile next = next_tile(p, summary, begin, end, start + w.split * share);
    if (!sliced && next.first < end) {
      fill_queries(afresh(at), shared.in, p, in, w, 0);
      fill_keys(afresh(at), shared.in, 0, p, in, w, next, 0);
      if (kStages == 2) fill_values(afresh(at), shared.in, 0, p, in, w, next);
    }
    for (int stage = 0; next.first < end; stage ^= kStages - 1) {
      const KeyTile own = next;
      next = next_tile(p, summary, begin, end, own.first + kKeys);
      await_tiles();
      if (kStages == 1) {
        fill_values(at, shared.in, 0, p, in, w, own);
      } else if (next.first < end) {
        fill_keys(at, shared.in, stage ^ (kStages - 1), p, in, w, next, 0);
        fill_values(at, shared.in, stage ^ (kStages - 1), p, in, w, next);
      }

      S scores = {{}, warp_row, own.first};
      int slice = 0;
      BT_ROLLED
      do {
        if (sliced) {
          fill_queries(afresh(at), shared.in, p, in, w, slice);
          fill_keys(afresh(at), shared.in, 0, p, in, w, own, slice);
          await_tiles();
        }
        multiply_keys(at, shared.in, stage, scores);
        if (kStages == 1) await_tiles();
      } while (sliced && (slice += kHead) < p.head_size);
      if (kStages == 1 && !sliced && next.first < end) fill_keys(at, shared.in, 0, p, in, w, next, 0);

      score(at, params, in, h, scores);
      if (own.first < int(common.begin) || own.first + kKeys > int(common.end))
        S::hide_outside_window(afresh(at), p, h, scores);
      if (own.masked) S::hide_masked(afresh(at), p, in, h, scores);
      const u64 kept =
          !kLean && p.dropout_bits > 0 ? S::template kept_by<KeptByDropout>(afresh(at), p, in, h, scores) : 0;
      raise_maxima(params, state, scores);
      add_values(at, params, shared.in, stage, state, scores, kept);
    }

    const Work done = work_of(u32(afresh(int(at.block))), p, in);
    barrier();
    finish_rows(afresh(at), shared, params, in, done, state, (BT_GLOBAL float*)out, lse, statistics);
    barrier();
    store_rows(afresh(at), shared, p, done, out, remainder);
  }
};

BT_KERNEL_FLOATS(AttendTiled, 64, 16, 32)
BT_KERNEL(AttendTiled<float, 128, 16, 16>)
BT_KERNEL_HALVES(AttendTiled, 128, 16, 32)
BT_KERNEL_HALVES(AttendTiled, 256, 16, 16)
BT_KERNEL_FLOATS(AttendTiled, 64, 64, 32)
BT_KERNEL_HALVES(AttendTiled, 128, 64, 32)
BT_KERNEL_HALVES(AttendTiled, 256, 64, 32)
BT_KERNEL_HALVES(AttendTiled, 64, 128, 64)
BT_KERNEL_HALVES(AttendTiled, 128, 128, 32)

}  // namespace gpu
}  // namespace bt
