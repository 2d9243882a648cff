// The equations are in flash_backward_cpu.cpp. One kernel makes all five products. A block owns a tile of keys, keeps
// their dK and dV in its registers, and adds its share of dQ to float32 sums in global memory.
#pragma once
#include "ops/attention/scores.h"

namespace bt {
namespace gpu {

// Block s of a head's `splits` takes every splits-th tile of keys. Usually it takes one, and all add to the same sums
// in any order. For the same bits on every run there are fewer, each with sums of its own, these strides apart.
struct AttendBackwardParams {
  AttentionGradientParams base;  // its q is float32, in rows that are padded to whole fragments
  MaskSummary summary;
  i64 q_split_stride, bias_split_stride;
};

// Each warp owns 16 of the kKeys keys, and a step takes kRows queries of one head. The scores are transposed, so that
// the weights and their gradients are left operands. A head wider than kHead is multiplied in slices, and each has its
// own block.
template <typename T, int kHead, int kKeys, int kRows>
struct AttendBackward {
  typedef AttendBackwardParams Params;
  BT_CONST DType kFragments = DTypeOf<T>::value;
  BT_CONST int kRowsOfStep = kRows, kKeysOfBlock = kKeys, kWarps = kKeys / kFragment, kThreads = kWarps * kWarp;
  BT_CONST int kBands = kRows / kFragment, kFeatures = kHead / kFragment, kEntries = kKeys / kSummaryKeys;
  BT_CONST int kResidentBlocks = 256 / kThreads;
  BT_CONST int kInFlight = kKeys == 128 ? kOnlyChunks : 1;
  typedef Scores<true, 1, kBands> S;

  struct Resident {
    Tile<T, kKeys, kHead> keys, values;
  };
  struct Shared {
    union {
      Resident in;
      Tile<float, kKeys, kHead> out;
    };
    Tile<T, kRows, kHead> queries, grads;
    Tile<T, kKeys, kRows> grad_scores;
    alignas(16) float max_score[kRows], inverse_total[kRows], mean[kRows];
  };

  struct Gradients {
    Sums keys[kFeatures], values[kFeatures];
  };

  // What a block works on.
  struct Work {
    Head h;
    int first_key, first_feature;
    BT_GLOBAL const i64* summary;  // the entries of its keys, for the first tile of rows
  };

  struct RowTile {
    int query, head;  // its first, and which of the group
    bool masked;      // whether the mask hides any of the warp's scores
  };

  struct RowStatistics {
    float max_score, inverse_total, mean;
  };

  static BT_FN int slices(BT_CONSTANT AttentionParams& p) { return ceil_div(max(p.head_size, p.value_size), kHead); }
  static BT_FN i64 blocks(BT_CONSTANT AttentionParams& p) { return p.batch * p.kv_heads * p.splits * slices(p); }

  // A bit for each of 64 of the block's keys, from its `skipped`-th on, that some row sees.
  static BT_FN u64 seen_keys(Place at, BT_CONSTANT Params& params, Work w, int skipped) {
    BT_CONSTANT AttentionParams& p = params.base.call;
    const Range reach = visible_keys(p, w.h, 0, int(w.h.queries) * p.group - 1);
    const u64 in_reach = bits_between(int(reach.begin), int(reach.end), w.first_key + skipped);
    if (!has_mask(p)) return in_reach;
    u64 seen = 0;
    for (int tile = lane_of(at); tile * kRows < w.h.queries; tile += kWarp) {
      BT_GLOBAL const i64* entry = w.summary + tile * params.summary.tile_stride + skipped / kSummaryKeys;
      seen |= u32(entry[0]) | (kEntries > 1 ? u64(entry[1]) << 32 : 0);
    }
    return in_reach & reduce_lanes<Or>(seen, kWarp);
  }

  // The first tile from `query` on that sees one of the keys, or one at or past `end`.
  static BT_FN RowTile first_tile(Place at, BT_CONSTANT Params& params, Work w, int query, int end) {
    for (; has_mask(params.base.call) && query < end; query += kRows) {
      BT_GLOBAL const i64* entries = w.summary + query / kRows * params.summary.tile_stride;
      u32 seen = 0;
      BT_UNROLL
      for (int i = 0; i < kEntries; ++i) seen |= u32(entries[i]);
      const int all = u16(u64(entries[warp_of(at) / 2]) >> (32 + warp_of(at) % 2 * kFragment));
      if (seen) return {query, 0, warp_uniform(all) != 0xffff};
    }
    return {query, 0, false};
  }

  static BT_FN StridedRows rows_of(BT_CONSTANT AttentionParams& p, BT_CONSTANT Operand& t, Head h, RowTile tile) {
    const i64 first = offset(t, h.b, int(h.first_query) + tile.query, h.index * p.group + tile.head);
    return {first, t.stride[1], int(h.queries) - tile.query};
  }

  static BT_FN void fill_keys(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& params, AttentionInputs in,
                              Work w, int slice) {
    BT_CONSTANT AttentionParams& p = params.base.call;
    const u64 seen = seen_keys(at, params, w, 0), seen_later = kKeys > 64 ? seen_keys(at, params, w, 64) : 0;
    const TileSource keys = {in.k, &p.k, p.head_size}, values = {in.v, &p.v, p.value_size};
    fill_tile<kThreads, kInFlight>(at, shared.in.keys, keys, key_rows(p.k, w.h, w.first_key, seen, seen_later), slice);
    fill_tile<kThreads, kInFlight>(at, shared.in.values, values, key_rows(p.v, w.h, w.first_key, seen, seen_later),
                                   slice);
  }

  static BT_FN void fill_rows(Place at, BT_SHARED Shared& shared, BT_CONSTANT AttentionGradientParams& g,
                              AttentionInputs in, BT_GLOBAL const void* grad, Head h, RowTile tile, int slice) {
    BT_CONSTANT AttentionParams& p = g.call;
    const TileSource queries = {in.q, &p.q, p.head_size}, grads = {grad, &g.grad, p.value_size};
    fill_tile<kThreads, kInFlight>(at, shared.queries, queries, rows_of(p, p.q, h, tile), slice);
    fill_tile<kThreads, kInFlight>(at, shared.grads, grads, rows_of(p, g.grad, h, tile), slice);
  }

  // The first kRows threads take a row each.
  static BT_FN RowStatistics load_statistics(Place at, BT_CONSTANT AttentionParams& p, Head h, RowTile tile,
                                             BT_GLOBAL const float* statistics, BT_GLOBAL const float* means) {
    if (at.rank >= min(int(kRows), int(h.queries) - tile.query)) return {0.0f, 0.0f, 0.0f};
    const i64 number = row_number(p, h, 0) + tile.head + (tile.query + at.rank) * (p.kv_heads * p.group);
    return {statistics[2 * number], statistics[2 * number + 1], means[number]};
  }

  static BT_FN void put_statistics(Place at, BT_SHARED Shared& shared, RowStatistics own) {
    if (at.rank >= kRows) return;
    shared.max_score[at.rank] = own.max_score;
    shared.inverse_total[at.rank] = own.inverse_total;
    shared.mean[at.rank] = own.mean;
  }

  // dots += the warp's keys times the transposed rows.
  static BT_FN void multiply_rows(Place at, BT_SHARED Tile<T, kKeys, kHead>& keys,
                                  BT_SHARED Tile<T, kRows, kHead>& rows, BT_LOCAL S& dots) {
    BT_UNROLL
    for (int d = 0; d < kHead; d += kFragment) {
      const Fragment<T> left = load_left(at, from_row(keys, warp_of(at) * kFragment), 0, d);
      BT_UNROLL
      for (int band = 0; band < kBands; ++band)
        mma(at, dots.f[band], left, load_right_transposed(at, rows, band * kFragment, d));
    }
  }

  static BT_FN void add_rows(Place at, BT_LOCAL Sums* sums, BT_LOCAL const Fragment<T>* weights,
                             BT_SHARED Tile<T, kRows, kHead>& rows) {
    BT_UNROLL
    for (int i = 0; i < kBands * kFeatures; ++i) {
      const int band = i / kFeatures, d = i % kFeatures;
      mma(at, sums[d], weights[band], load_right(at, rows, band * kFragment, d * kFragment));
    }
  }

  // Turns the dot products in `scores` into the weights after dropout, and the weights' gradients in `grads` into those
  // of the scaled dot products.
  static BT_FN void differentiate(Place at, BT_SHARED Shared& shared, BT_CONSTANT AttentionGradientParams& g,
                                  AttentionInputs in, Work w, bool cut, bool masked, BT_LOCAL S& scores,
                                  BT_LOCAL S& grads, BT_GLOBAL float* grad_bias) {
    BT_CONSTANT AttentionParams& p = g.call;
    S::scale(p, scores);
    S capped = scores;
    S::add_biases(at, p, in, w.h, scores);
    if (cut) S::hide_outside_window(afresh(at), p, w.h, scores);
    if (masked) S::hide_masked(afresh(at), p, in, w.h, scores);

    u64 kept = 0;
    if (p.dropout_bits > 0) {
      kept = S::template kept_by<KeptByDropout>(afresh(at), p, in, w.h, scores);
      BT_UNROLL
      for (int i = 0; i < S::kCount; ++i) S::nth(grads, i) *= kept >> i & 1 ? p.kept_factor.value : 0.0f;
    }
    BT_UNROLL
    for (int i = 0; i < S::kCount; ++i) {
      const int row = S::across(at, i);
      const float weight = quick_exp(S::nth(scores, i) - shared.max_score[row]) * shared.inverse_total[row];
      S::nth(scores, i) = weight;
      // Where the weight is 0, its gradient may be NaN.
      S::nth(grads, i) = weight == 0.0f ? 0.0f : weight * (S::nth(grads, i) - shared.mean[row]);
    }
    if (p.dropout_bits > 0) {
      BT_UNROLL
      for (int i = 0; i < S::kCount; ++i) S::nth(scores, i) *= kept >> i & 1 ? p.kept_factor.value : 0.0f;
    }

    if (g.bias.dtype != kAbsent && p.grid_w == 0 && w.first_feature == 0) {
      at = afresh(at);
      BT_UNROLL
      for (int i = 0; i < S::kCount; ++i) {
        const i64 index = score_offset(g.bias, w.h, S::place_of(at, p, w.h, grads, i));
        if (S::nth(grads, i) != 0.0f) global_add(grad_bias + index, S::nth(grads, i));  // 0 for all that do not exist
      }
    }
    if (p.softcap.value > 0.0f) {
      const float inverse = quick_reciprocal(p.softcap.value);
      BT_UNROLL
      for (int i = 0; i < S::kCount; ++i) {
        const float t = S::nth(capped, i) * inverse;
        S::nth(grads, i) = S::nth(grads, i) == 0.0f ? 0.0f : S::nth(grads, i) * (1.0f - t * t);
      }
    }
  }

  // One thread adds all of a row's vertical terms, and another its horizontal ones, which keeps their order fixed.
  static BT_FN void add_to_grid_terms(Place at, BT_SHARED Shared& shared, BT_CONSTANT AttentionGradientParams& g,
                                      Work w, RowTile tile, BT_GLOBAL float* grad_terms) {
    BT_CONSTANT AttentionParams& p = g.call;
    const int query = tile.query + at.rank % kRows;
    if (at.rank >= 2 * kRows || query >= w.h.queries) return;
    grad_terms += offset(g.bias, w.h.b, w.h.index * p.group + tile.head, query);
    BT_ROLLED
    for (int key = w.first_key; key < min(w.first_key + kKeys, int(w.h.keys)); ++key) {
      const int term =
          at.rank < kRows ? vertical_term(p, query, key / p.grid_w) : horizontal_term(p, query, key % p.grid_w);
      global_add(grad_terms + term * g.bias.step, take_element(shared.grad_scores, key - w.first_key, at.rank % kRows));
    }
  }

  // The terms get the rounded gradients along with dQ. Their sums cancel, so they first get what that rounding loses.
  static BT_FN void add_remainders_to_grid(Place at, BT_SHARED Shared& shared, BT_CONSTANT AttentionGradientParams& g,
                                           Work w, RowTile tile, BT_LOCAL const S& grads, BT_GLOBAL float* grad_terms) {
    BT_UNROLL
    for (int band = 0; band < kBands; ++band) {
      Sums rest = grads.f[band];
      take_term(T(), rest);
      put_fragment(at, from_row(shared.grad_scores, warp_of(at) * kFragment), 0, band * kFragment, rounded(T(), rest));
    }
    barrier();
    add_to_grid_terms(at, shared, g, w, tile, grad_terms);
    barrier();
  }

  // dQ += dS K. Each warp takes one band of rows, and kShare fragments of the features.
  static BT_FN void add_to_queries(Place at, BT_SHARED Shared& shared, BT_CONSTANT AttentionGradientParams& g, Work w,
                                   RowTile tile, BT_GLOBAL float* grad_q) {
    BT_CONSTANT AttentionParams& p = g.call;
    const int kShare = kBands * kFeatures / kWarps;
    const int top = warp_of(at) % kBands * kFragment, left = warp_of(at) / kBands * kShare * kFragment;
    Sums sums[kShare] = {};
    BT_UNROLL
    for (int key = 0; key < kKeys; key += kFragment) {
      const Fragment<T> grads = load_left_transposed(at, shared.grad_scores, key, top);
      BT_UNROLL
      for (int n = 0; n < kShare; ++n)
        mma(at, sums[n], grads, load_right(at, shared.in.keys, key, left + n * kFragment));
    }
    const StridedRows rows = rows_of(p, g.q, w.h, tile);
    const int row = top + fragment_row(at), column = w.first_feature + left;
    BT_UNROLL
    for (int e = 0; e < 4; e += 2) {
      BT_GLOBAL float* to = grad_q + (row_start(rows, row + rows_down(e)) + (column + fragment_column(at)));
      BT_UNROLL
      for (int n = 0; n < kShare; ++n) {
        if (!has_row(rows, rows_down(e), row) || column + n * kFragment >= p.head_size) break;
        BT_UNROLL
        for (int i = e; i < kLaneElements; i += 4)
          global_add_pair(to + n * kFragment + columns_along(i), sums[n].v[i] * p.scale.value,
                          sums[n].v[i + 1] * p.scale.value);
      }
    }
  }

  static BT_FN void store_keys(Place at, BT_SHARED Shared& shared, Work w, BT_LOCAL const Sums* sums, float factor,
                               BT_GLOBAL void* data, BT_CONSTANT Operand& t, int width) {
    BT_UNROLL
    for (int d = 0; d < kFeatures; ++d)
      put_fragment(at, from_row(shared.out, warp_of(at) * kFragment), 0, d * kFragment, sums[d]);
    barrier();
    BT_ROLLED
    for (int i = at.rank; i < kKeys * kHead / kPack; i += kThreads) {
      const TileCell cell = nth_pack<kHead>(i);
      const int key = w.first_key + cell.row;
      Pack pack = take_pack(shared.out, cell.row, cell.column);
      BT_UNROLL
      for (int j = 0; j < kPack; ++j) pack.v[j] *= factor;
      store(data, span(t, key_offset(t, w.h, key), w.first_feature + cell.column, key < w.h.keys ? width : 0), pack);
    }
    barrier();
  }

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& params, BT_ATTENTION_INPUTS,
                        BT_GLOBAL const i64* summary, BT_GLOBAL const float* statistics, BT_GLOBAL const void* grad,
                        BT_GLOBAL const float* means, BT_GLOBAL float* grad_q, BT_GLOBAL void* grad_k,
                        BT_GLOBAL void* grad_v, BT_GLOBAL float* grad_bias) {
    BT_CONSTANT AttentionGradientParams& g = params.base;
    BT_CONSTANT AttentionParams& p = g.call;
    const AttentionInputs in = BT_GATHER_INPUTS;
    u32 b = u32(at.block);
    const int own_slice = pop_index(b, slices(p)), split = pop_index(b, p.splits), index = pop_index(b, p.kv_heads);
    const Head found = head_of<false>(p, in, b, index);
    if (!check_bounds<false>(at, p, found)) return;
    const Head h = narrowed(found);
    const bool sliced = slices(p) > 1;
    grad_q += split * params.q_split_stride;
    grad_bias += split * params.bias_split_stride;

    for (int first_key = split * kKeys; first_key < h.keys; first_key += p.splits * kKeys) {
      const Work w = {h, first_key, own_slice * kHead,
                      entries_of(summary, params.summary, h, 0) + first_key / kSummaryKeys};

      // The queries that see any of the block's keys, and those that see all the warp's.
      const Range reach = seeing_queries(p, h, first_key, min(first_key + kKeys, int(h.keys)) - 1);
      const int end = reach.begin < reach.end ? int(reach.end) : 0,
                warp_key = first_key + warp_uniform(warp_of(at)) * kFragment;
      const Range common = seeing_queries(p, h, warp_key + kFragment - 1, warp_key);
      const int common_begin = int(common.begin), common_end = warp_key + kFragment <= h.keys ? int(common.end) : 0;

      Gradients sums = {};
      RowTile next = first_tile(at, params, w, int(reach.begin) / kRows * kRows, end);
      if (!sliced && next.query < end) {
        fill_keys(afresh(at), shared, params, in, w, 0);
        fill_rows(afresh(at), shared, g, in, grad, h, next, 0);
      }
      put_statistics(at, shared, load_statistics(at, p, h, next, statistics, means));
      while (next.query < end) {
        // The scores and the weights' gradients. The block's own slice comes last, and stays in the tiles.
        const RowTile own = next;
        S scores = {{}, own.query * p.group + own.head, warp_key}, grads = scores;
        int slice = own_slice;
        BT_ROLLED
        do {
          if (sliced) {
            slice = slice + 1 < slices(p) ? slice + 1 : 0;
            barrier();
            fill_keys(afresh(at), shared, params, in, w, slice * kHead);
            fill_rows(afresh(at), shared, g, in, grad, h, own, slice * kHead);
          }
          await_tiles();
          multiply_rows(at, shared.in.keys, shared.queries, scores);
          multiply_rows(at, shared.in.values, shared.grads, grads);
        } while (slice != own_slice);

        // dV and dK.
        const bool cut = own.query < common_begin || own.query + kRows > common_end;
        differentiate(at, shared, g, in, w, cut, own.masked, scores, grads, grad_bias);
        if (sizeof(T) == 2 && p.grid_w > 0 && own_slice == 0)
          add_remainders_to_grid(afresh(at), shared, g, w, own, grads, grad_bias);
        Fragment<T> weights[kBands], grad_scores[kBands];
        BT_UNROLL
        for (int band = 0; band < kBands; ++band) {
          weights[band] = rounded(T(), scores.f[band]);
          grad_scores[band] = rounded(T(), grads.f[band]);
          put_fragment(at, from_row(shared.grad_scores, warp_of(at) * kFragment), 0, band * kFragment,
                       grad_scores[band]);
        }
        add_rows(at, sums.values, weights, shared.grads);
        add_rows(at, sums.keys, grad_scores, shared.queries);
        if (++next.head == p.group) next = first_tile(at, params, w, own.query + kRows, end);
        barrier();

        // dQ, while the next rows arrive.
        at = afresh(at);
        if (!sliced && next.query < end) fill_rows(at, shared, g, in, grad, h, next, 0);
        const RowStatistics coming = load_statistics(at, p, h, next, statistics, means);
        add_to_queries(at, shared, g, w, own, grad_q);
        if (p.grid_w > 0 && own_slice == 0) add_to_grid_terms(afresh(at), shared, g, w, own, grad_bias);
        put_statistics(at, shared, coming);
      }

      barrier();
      store_keys(afresh(at), shared, w, sums.keys, p.scale.value, grad_k, g.k, p.head_size);
      store_keys(afresh(at), shared, w, sums.values, 1.0f, grad_v, g.v, p.value_size);
    }
  }
};

BT_KERNEL(AttendBackward<float, 64, 32, 16>)
BT_KERNEL_HALVES(AttendBackward, 64, 64, 32)
BT_KERNEL_HALVES(AttendBackward, 128, 32, 16)
BT_KERNEL_HALVES(AttendBackward, 128, 128, 32)

}  // namespace gpu
}  // namespace bt
