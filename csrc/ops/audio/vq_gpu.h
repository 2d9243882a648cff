// Three launches: the codes' norms, a search that leaves a few candidates for each vector, and the choice among those.
#pragma once
#include "gpu/gemm.h"
#include "gpu/rows.h"
#include "ops/audio/vq.h"

namespace bt {
namespace gpu {

// Two of a block's warps work on each vector, and each names a candidate.
BT_CONST int kCandidatesPerPart = 2;

struct VqNorms {
  typedef VqParams Params;
  typedef RowShared Shared;
  BT_CONST int kThreads = kRowThreads;

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* codebook,
                        BT_GLOBAL float* half_norms) {
    const Row row = row_of(at, p.codes, p.depth);
    float squares = 0.0f;
    for (i64 column = row.first; column < row.width; column += row.jump) {
      const Pack pack = load(codebook, span(p.codebook, row, column));
      BT_UNROLL
      for (int i = 0; i < kPack; ++i) squares += pack.v[i] * pack.v[i];
    }
    squares = reduce_row<Sum>(at, shared, row, squares);
    if (row.leader) half_norms[row.index] = 0.5f * squares;
  }
};

struct VqBest {
  float score;
  u32 code;
};

// The GEMM core's operands.
struct VqProblem {
  BT_CONSTANT VqParams* p;
  BT_GLOBAL const void *x, *codebook;

  template <int kThreads, typename Tile>
  static BT_FN void fill_left(Place at, BT_LOCAL const VqProblem& q, BT_SHARED Tile& tile, i64 row, i64 k) {
    fill_from_matrix<kThreads>(at, tile, q.x, q.p->x, q.p->rows, q.p->depth, row, k);
  }

  template <int kThreads, typename Tile>
  static BT_FN void fill_right(Place at, BT_LOCAL const VqProblem& q, BT_SHARED Tile& tile, i64 code, i64 k) {
    fill_from_matrix<kThreads>(at, tile, q.codebook, q.p->codebook, q.p->codes, q.p->depth, code, k);
  }
};

// A block has a tile's vectors, and every `parts`-th tile of the codes. A lane meets the codes of its four vectors in
// rising order. A candidate is a 64-bit key, (sortable score, ~code), so that the largest key is the best score with
// the lowest code.
template <typename T>
struct VqSearch {
  typedef VqParams Params;
  typedef Gemm<T, kSmallGemm> Core;
  BT_GEMM_KERNEL(Core, T)
  BT_CONST int kVectors = 2 * Core::kBands;

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* x,
                        BT_GLOBAL const void* codebook, BT_GLOBAL const float* half_norms, BT_GLOBAL i64* candidates) {
    u32 part = u32(at.block);
    const i64 top = i64(pop_index(part, u32(ceil_div(p.rows, kSmallGemm)))) * kSmallGemm;
    const VqProblem problem = {&p, x, codebook};
    VqBest best[kVectors];
    BT_UNROLL
    for (int i = 0; i < kVectors; ++i) best[i] = {-math::infinity(), 0};

    for (int first = part * kSmallGemm; first < p.codes; first += int(p.parts) * kSmallGemm) {
      const typename Core::WarpSums products = Core::multiply(at, shared, problem, top, first, 0, p.depth);
      BT_UNROLL
      for (int j = 0; j < 8; ++j) {
        const int code = first + Core::warp_column(at) + fragment_column(at) + j / 2 * 8 + j % 2;
        const float half_norm = half_norms[min(code, int(p.codes) - 1)];
        BT_UNROLL
        for (int i = 0; i < kVectors; ++i) {
          const float score = products.f[i / 2][j / 4].v[in_row(i % 2, j % 4)] - half_norm;
          if (code < p.codes && score > best[i].score) best[i] = {score, u32(code)};
        }
      }
    }

    BT_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      const u64 key = reduce_fragment_row<Max>(u64(sortable_bits(best[i].score)) << 32 | u64(~best[i].code));
      const i64 row = top + Core::warp_row(at) + 8 * i + fragment_row(at);
      if (row < p.rows && fragment_column(at) == 0)
        candidates[(row * p.parts + part) * kCandidatesPerPart + warp_of(at) / 2] = i64(key);
    }
  }
};

// A warp for each vector.
struct VqChoose {
  typedef VqParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = 256, kRows = kThreads / kWarp;

  static BT_FN void run(Place at, BT_SHARED Shared&, BT_CONSTANT Params& p, BT_GLOBAL const void* codebook,
                        BT_GLOBAL const i64* candidates, BT_GLOBAL void* out, BT_GLOBAL i64* indices) {
    const i64 row = at.block * kRows + warp_of(at), count = p.parts * kCandidatesPerPart;
    if (row >= p.rows) return;
    u64 key = 0;
    for (i64 i = lane_of(at); i < count; i += kWarp) key = max(key, u64(candidates[row * count + i]));
    key = reduce_lanes<Max>(key, kWarp);
    const i64 code = u32(key >> 32) == sortable_bits(math::infinity()) ? 0 : i64(~u32(key));
    if (lane_of(at) == 0) indices[row] = code;
    for (i64 column = lane_of(at) * kPack; column < p.depth; column += kWarp * kPack) {
      copy(codebook, span(p.codebook, offset(p.codebook, code), column, p.depth), out,
           span(p.out, offset(p.out, row), column, p.depth));
    }
  }
};

BT_KERNEL(VqNorms)
BT_KERNEL(VqSearch<float>)
BT_KERNEL(VqSearch<f16>)
BT_KERNEL(VqSearch<bf16>)
BT_KERNEL(VqChoose)

}  // namespace gpu
}  // namespace bt
