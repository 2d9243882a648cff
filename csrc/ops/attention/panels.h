// The matrix products of the tiled GPU kernels, in q's type T. A "line" is a row of q or a key. A block keeps 64 lines
// resident, 16 to a warp: rows in one kernel and keys in another. The other side's lines are streamed past them 32 at a
// time, in slices of 128 bytes.
#pragma once
#include "gpu/tile.h"
#include "ops/attention/softmax.h"

namespace bt {
namespace gpu {

BT_CONST int kResidentLines = 64, kStreamedLines = 32, kPanelThreads = 128;

// A lane's share of a tile of scores: one resident line, against half of the streamed ones.
struct Cells {
  float v[kTile];
};

BT_FN int resident_line(Place at) { return at.rank / 2; }
BT_FN int first_streamed(Place at) { return at.rank % 2 * kTile; }

// Some consecutive rows or keys of a tensor. Those that are not present, which may hold NaN, read as zeros.
struct Lines {
  BT_GLOBAL const void* data;
  BT_CONSTANT Operand* t;
  i64 start;
  int first, group, size;
  u64 present;
};

BT_FN u64 first_bits(i64 count) { return count >= 64 ? ~u64(0) : (u64(1) << max(count, i64(0))) - 1; }

BT_FN Lines row_lines(BT_CONSTANT AttentionParams& p, Head h, BT_GLOBAL const void* data, BT_CONSTANT Operand& t,
                      int size, int first) {
  return {data, &t, row_offset(p, t, h, 0), first, p.group, size, first_bits(h.queries * p.group - first)};
}

BT_FN Lines key_lines(Head h, BT_GLOBAL const void* data, BT_CONSTANT Operand& t, int size, i64 first, u64 present) {
  return {data, &t, key_offset(t, h, first), 0, 1, size, present};
}

BT_FN Span span(Lines lines, int line, int column) {
  const int index = lines.first + line;
  const i64 start = lines.start + offset(*lines.t, 0, index / lines.group, index % lines.group);
  return span(*lines.t, start, column, lines.present >> line & 1 ? lines.size : 0);
}

// The resident lines stay in shared memory if kResidentBytes hold one, and are staged again for each tile otherwise.
template <typename T, int kResidentBytes>
struct Panels {
  typedef Tile<T> Mma;
  BT_CONST int kSlice = 128 / sizeof(T), kResidentSlice = kResidentBytes / sizeof(T);
  BT_CONST int kResidentPitch = Pitch<T, kResidentSlice>::value, kSlicePitch = Pitch<T, kSlice>::value,
               kScorePitch = Pitch<float, kStreamedLines>::value, kWeightPitch = Pitch<T, kStreamedLines>::value;
  struct Resident {
    alignas(32) T lines[kResidentLines * kResidentPitch];
  };
  struct Workspace {
    alignas(32) T slice[kStreamedLines * kSlicePitch];
    alignas(32) float scores[kPanelThreads / kWarp][kTile * kScorePitch];  // then the weights, as T
  };

  // The fetches are in flight while slower warps finish with the slice before.
  static BT_FN void stage_slice(Place at, BT_SHARED Workspace& workspace, Lines streamed, int first) {
    const int kPacks = kStreamedLines * kSlice / (kPanelThreads * kPack);
    RawPack raw[kPacks];
    BT_UNROLL
    for (int n = 0; n < kPacks; ++n) {
      const int i = (n * kPanelThreads + at.rank) * kPack;
      raw[n] = load_raw(streamed.data, span(streamed, i / kSlice, first + i % kSlice));
    }
    barrier();
    BT_UNROLL
    for (int n = 0; n < kPacks; ++n) {
      const int i = (n * kPanelThreads + at.rank) * kPack;
      stage(workspace.slice + i / kSlice * kSlicePitch + i % kSlice, raw[n], streamed.t->dtype);
    }
  }

  // The lane's own cells of the warp's scratch, which are free between products.
  static BT_FN BT_SHARED float* scratch_cells(Place at, BT_SHARED Workspace& workspace) {
    return workspace.scores[warp_of(at)] + lane_of(at) / 2 * kScorePitch + first_streamed(at);
  }

  // The dot products of the resident lines with the streamed ones. `staged` says that an earlier call has filled
  // `resident`.
  static BT_FN Cells dots(Place at, BT_SHARED Workspace& workspace, BT_SHARED Resident& resident, Lines lines,
                          bool staged, Lines streamed) {
    typename Mma::Sum sums[2];
    Mma::zero(sums[0]);
    Mma::zero(sums[1]);
    for (int first = 0; first < lines.size; first += kSlice) {
      stage_slice(at, workspace, streamed, first);
      if (first % kResidentSlice == 0 && (lines.size > kResidentSlice || !staged)) {
        for (int i = at.rank * kPack; i < kResidentLines * kResidentSlice; i += kPanelThreads * kPack) {
          const RawPack raw = load_raw(lines.data, span(lines, i / kResidentSlice, first + i % kResidentSlice));
          stage(resident.lines + i / kResidentSlice * kResidentPitch + i % kResidentSlice, raw, lines.t->dtype);
        }
      }
      barrier();
      for (int d = 0; d < kSlice && first + d < lines.size; d += kTile) {
        typename Mma::Left left;
        Mma::load(at, left, resident.lines + warp_of(at) * kTile * kResidentPitch + first % kResidentSlice + d,
                  kResidentPitch);
        BT_UNROLL
        for (int t = 0; t < 2; ++t) {
          typename Mma::RightTransposed right;
          Mma::load(at, right, workspace.slice + t * kTile * kSlicePitch + d, kSlicePitch);
          Mma::multiply_add(sums[t], left, right);
        }
      }
    }
    Mma::store(at, sums[0], workspace.scores[warp_of(at)], kScorePitch);
    Mma::store(at, sums[1], workspace.scores[warp_of(at)] + kTile, kScorePitch);
    warp_barrier();
    Cells cells;
    BT_UNROLL
    for (int j = 0; j < kTile; ++j) cells.v[j] = scratch_cells(at, workspace)[j];
    return cells;
  }

  // For each resident line, kFeatures consecutive features.
  template <int kFeatures>
  struct Sums {
    typename Mma::Sum tiles[kFeatures / kTile];
  };

  template <int kFeatures>
  static BT_FN void zero(BT_LOCAL Sums<kFeatures>& sums) {
    BT_UNROLL
    for (int t = 0; t < kFeatures / kTile; ++t) Mma::zero(sums.tiles[t]);
  }

  // Adds the streamed lines' features from first_feature on, weighted by the cells, which are rounded to T.
  template <int kFeatures>
  static BT_FN void add_weighted(Place at, BT_SHARED Workspace& workspace, BT_LOCAL Sums<kFeatures>& sums, Cells cells,
                                 Lines streamed, int first_feature) {
    BT_SHARED T* weights = (BT_SHARED T*)workspace.scores[warp_of(at)];
    warp_barrier();
    BT_UNROLL
    for (int n = 0; n < 2; ++n) {
      Pack pack;
      BT_UNROLL
      for (int i = 0; i < kPack; ++i) pack.v[i] = cells.v[n * kPack + i];
      stage(weights + lane_of(at) / 2 * kWeightPitch + first_streamed(at) + n * kPack, round_to(kF32, pack), kF32);
    }
    BT_UNROLL
    for (int first = 0; first < kFeatures; first += kSlice) {
      if (first_feature + first >= streamed.size) break;
      stage_slice(at, workspace, streamed, first_feature + first);
      barrier();
      for (int j = 0; j < kStreamedLines; j += kTile) {
        typename Mma::Left left;
        Mma::load(at, left, weights + j, kWeightPitch);
        BT_UNROLL
        for (int d = 0; d < kSlice; d += kTile) {
          typename Mma::Right right;
          Mma::load(at, right, workspace.slice + j * kSlicePitch + d, kSlicePitch);
          Mma::multiply_add(sums.tiles[(first + d) / kTile], left, right);
        }
      }
    }
  }

  // Writes the sums times a factor, or zeros if that is 0, to the lane's resident line, which has `size` features.
  // `remainder`, if given, lies as `data` does, and gets what the rounding left out.
  template <int kFeatures>
  static BT_FN void write(Place at, BT_SHARED Workspace& workspace, BT_LOCAL const Sums<kFeatures>& sums, float factor,
                          BT_GLOBAL void* data, BT_CONSTANT Operand& t, i64 start, int first_feature, int size,
                          BT_GLOBAL void* remainder = nullptr) {
    warp_barrier();
    BT_UNROLL
    for (int n = 0; n < kFeatures / kTile; ++n) {
      Pack pack = sum_to_lanes<T>(at, sums.tiles[n], workspace.scores[warp_of(at)]);
      BT_UNROLL
      for (int i = 0; i < kPack; ++i) pack.v[i] = factor == 0.0f ? 0.0f : pack.v[i] * factor;
      const Span to = span(t, start, first_feature + n * kTile + lane_of(at) % 2 * kPack, size);
      const RawPack rounded = round_to(to.dtype, pack);
      store_raw(data, to, rounded);
      if (!remainder) continue;
      const Pack kept = unpack(rounded, to.dtype);
      BT_UNROLL
      for (int i = 0; i < kPack; ++i) pack.v[i] -= kept.v[i];
      store(remainder, to, pack);
    }
  }
};

}  // namespace gpu
}  // namespace bt
