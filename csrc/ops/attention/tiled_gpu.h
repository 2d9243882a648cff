// Many rows: both products run on the matrix tile, in q's type T. The weights are rounded to T for the
// second.
#pragma once
#include "gpu/tile.h"
#include "ops/attention/softmax.h"

namespace bt {
namespace gpu {

BT_CONST int kAttendRows = 64;

// A block takes 64 rows, 16 to a warp, and kValues features of the output. Keys come 32 at a time, in slices
// of 128 bytes. Q stays in shared memory if 256 bytes of a row hold it, and is staged again for each tile
// otherwise.
template <typename T, int kValues>
struct AttendTiled {
  typedef AttentionParams Params;
  typedef Tile<T> Mma;
  BT_CONST int kThreads = 128, kKeys = 32, kSlice = 128 / sizeof(T), kQuerySlice = 2 * kSlice;
  BT_CONST int kQueryPitch = Pitch<T, kQuerySlice>::value, kSlicePitch = Pitch<T, kSlice>::value,
               kScorePitch = Pitch<float, kKeys>::value, kWeightPitch = Pitch<T, kKeys>::value;
  struct Shared {
    alignas(32) T queries[kAttendRows * kQueryPitch];
    alignas(32) T slice[kKeys * kSlicePitch];
    alignas(32) float scores[kThreads / kWarp][kTile * kScorePitch];  // then the weights, as T
  };

  struct Work {
    i64 b, head, end;
    int first_row, rows;
  };

  static BT_FN void stage_queries(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* q,
                                  Work w, int first) {
    for (int i = at.rank * kPack; i < kAttendRows * kQuerySlice; i += kThreads * kPack) {
      const int row = i / kQuerySlice, column = i % kQuerySlice;
      const i64 start = row_offset(p, p.q, w.b, w.head, w.first_row + row);
      const Span from = span_of<T>(p.q, start, first + column, row < w.rows ? p.head_size : 0);
      stage(shared.queries + row * kQueryPitch + column, fetch(q, from), from.dtype);
    }
  }

  // Keys that are masked or past the end, which may hold NaN, are staged as zeros. The fetches are in flight
  // while slower warps finish with the slice before.
  static BT_FN void stage_slice(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* cache,
                                BT_CONSTANT Operand& t, BT_GLOBAL const u8* mask, Work w, i64 first_key, int first,
                                int size) {
    const int kPacks = kKeys * kSlice / (kThreads * kPack);
    Raw raw[kPacks];
    BT_UNROLL
    for (int n = 0; n < kPacks; ++n) {
      const int i = (n * kThreads + at.rank) * kPack;
      const i64 key = first_key + i / kSlice;
      const bool kept = key < w.end && is_kept(p, mask, w.b, key);
      raw[n] = fetch(cache, span(t, offset(t, w.b, key, w.head), first + i % kSlice, kept ? size : 0));
    }
    barrier();
    BT_UNROLL
    for (int n = 0; n < kPacks; ++n) {
      const int i = (n * kThreads + at.rank) * kPack;
      stage(shared.slice + i / kSlice * kSlicePitch + i % kSlice, raw[n], t.dtype);
    }
  }

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* q,
                        BT_GLOBAL const void* k, BT_GLOBAL const void* v, BT_GLOBAL const void* lengths,
                        BT_GLOBAL const u8* mask, BT_GLOBAL void* out) {
    // The last rows see the most keys, and go first.
    const int all_rows = int(p.queries) * p.group, row_blocks = ceil_div(all_rows, kAttendRows);
    i64 b = at.block;
    const int first_value = int(peel(b, ceil_div(p.value_size, kValues))) * kValues;
    const int first_row = (row_blocks - 1 - int(peel(b, row_blocks))) * kAttendRows;
    const int rows = lesser(all_rows - first_row, kAttendRows);
    const i64 head = peel(b, p.kv_heads), length = checked_length(at, p, lengths, b);
    const KeyRange any = visible_keys(p, length, first_row / p.group, (first_row + rows - 1) / p.group);
    const Work work = {b, head, any.end, first_row, rows};

    // Two lanes share a row's softmax, each with half of a tile's keys.
    const int own_row = warp_of(at) * kTile + lane_of(at) / 2, own_key = lane_of(at) % 2 * kTile;
    const int query = (first_row + lesser(own_row, rows - 1)) / p.group;
    const KeyRange seen = visible_keys(p, length, query, query);
    BT_SHARED float* scratch = shared.scores[warp_of(at)];
    BT_SHARED T* weights = (BT_SHARED T*)scratch;
    float peak = -math::infinity(), total = 0.0f;
    typename Mma::Sum sums[kValues / kTile];
    BT_UNROLL
    for (int t = 0; t < kValues / kTile; ++t) Mma::zero(sums[t]);

    for (i64 first_key = any.begin; first_key < any.end; first_key += kKeys) {
      // Scores.
      typename Mma::Sum dots[2];
      typename Mma::Left left;
      Mma::zero(dots[0]);
      Mma::zero(dots[1]);
      for (int first = 0; first < p.head_size; first += kSlice) {
        stage_slice(at, shared, p, k, p.k, mask, work, first_key, first, p.head_size);
        if (first % kQuerySlice == 0 && (p.head_size > kQuerySlice || first_key == any.begin))
          stage_queries(at, shared, p, q, work, first);
        barrier();
        for (int d = 0; d < kSlice && first + d < p.head_size; d += kTile) {
          Mma::load(at, left, shared.queries + warp_of(at) * kTile * kQueryPitch + first % kQuerySlice + d,
                    kQueryPitch);
          BT_UNROLL
          for (int t = 0; t < 2; ++t) {
            typename Mma::RightTransposed right;
            Mma::load(at, right, shared.slice + t * kTile * kSlicePitch + d, kSlicePitch);
            Mma::multiply_add(dots[t], left, right);
          }
        }
      }
      Mma::store(at, dots[0], scratch, kScorePitch);
      Mma::store(at, dots[1], scratch + kTile, kScorePitch);
      warp_barrier();

      // Weights, and the running sums brought to the same peak.
      Pack scores[2];
      float top = peak;
      BT_UNROLL
      for (int j = 0; j < kTile; ++j) {
        const i64 key = first_key + own_key + j;
        const bool visible = key >= seen.begin && key < seen.end && is_kept(p, mask, b, key);
        const float score =
            visible ? score_of(p, scratch[lane_of(at) / 2 * kScorePitch + own_key + j]) : -math::infinity();
        scores[j / kPack].v[j % kPack] = score;
        top = greater(top, score);
      }
      top = reduce_lanes<Max>(top, 2);
      const float shrink = weight_of(peak, top);
      peak = top;
      total *= shrink;
      BT_UNROLL
      for (int j = 0; j < kTile; ++j)
        total += scores[j / kPack].v[j % kPack] = weight_of(scores[j / kPack].v[j % kPack], top);
      warp_barrier();
      typename Mma::RowScale scale;
      Mma::load(at, scale, scratch, shrink);
      BT_UNROLL
      for (int t = 0; t < kValues / kTile; ++t) Mma::scale_rows(sums[t], scale);
      BT_UNROLL
      for (int n = 0; n < 2; ++n)
        stage(weights + lane_of(at) / 2 * kWeightPitch + own_key + n * kPack, round_to(kF32, scores[n]), kF32);

      // Values.
      BT_UNROLL
      for (int first = 0; first < kValues; first += kSlice) {
        if (first_value + first >= p.value_size) break;
        stage_slice(at, shared, p, v, p.v, mask, work, first_key, first_value + first, p.value_size);
        barrier();
        for (int j = 0; j < kKeys; j += kTile) {
          Mma::load(at, left, weights + j, kWeightPitch);
          BT_UNROLL
          for (int d = 0; d < kSlice; d += kTile) {
            typename Mma::Right right;
            Mma::load(at, right, shared.slice + j * kSlicePitch + d, kSlicePitch);
            Mma::multiply_add(sums[(first + d) / kTile], left, right);
          }
        }
      }
    }

    total = reduce_lanes<Sum>(total, 2);
    warp_barrier();
    const i64 start = row_offset(p, p.out, b, head, first_row + own_row);
    BT_UNROLL
    for (int t = 0; t < kValues / kTile; ++t) {
      const int column = first_value + t * kTile + lane_of(at) % 2 * kPack;
      store(out, span_of<T>(p.out, start, column, own_row < rows ? p.value_size : 0),
            normalised(take<T>(at, sums[t], scratch), total));
    }
  }
};

BT_KERNEL_FLOATS(AttendTiled, 64)
BT_KERNEL_FLOATS(AttendTiled, 128)

}  // namespace gpu
}  // namespace bt
