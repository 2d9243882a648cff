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

// The GEMM core's Problem. It hands a thread the same two rows for every tile, with the codes in rising order.
struct VqProblem {
  BT_CONSTANT VqParams* p;
  BT_GLOBAL const void* x;
  BT_GLOBAL const void* codebook;
  BT_GLOBAL const float* half_norms;
  BT_LOCAL VqBest* upper;
  BT_LOCAL VqBest* lower;

  static BT_FN DType left_dtype(BT_LOCAL const VqProblem& q) { return q.p->x.dtype; }
  static BT_FN DType right_dtype(BT_LOCAL const VqProblem& q) { return q.p->codebook.dtype; }

  static BT_FN RawPack fetch_left(BT_LOCAL const VqProblem& q, i64 row, i64 k) {
    return load_raw(q.x, span(q.p->x, offset(q.p->x, row), k, row < q.p->rows ? q.p->depth : 0));
  }

  static BT_FN RawPack fetch_right(BT_LOCAL const VqProblem& q, i64 row, i64 k) {
    return load_raw(q.codebook, span(q.p->codebook, offset(q.p->codebook, row), k, row < q.p->codes ? q.p->depth : 0));
  }

  static BT_FN VqBest better(VqBest held, VqBest other, bool counts) {
    const bool wins = counts && other.score > held.score;
    return {wins ? other.score : held.score, wins ? other.code : held.code};
  }

  static BT_FN void finish(BT_LOCAL const VqProblem& q, i64 row, i64 column, Pack products) {
    const Pack half_norms = load(q.half_norms, Span{column, 1, q.p->codes - column, kF32, 1});
    VqBest best = {-math::infinity(), 0};
    BT_UNROLL
    for (int i = 0; i < kPack; ++i)
      best = better(best, VqBest{products.v[i] - half_norms.v[i], u32(column + i)}, column + i < q.p->codes);
    *q.upper = better(*q.upper, best, (row & kTile) == 0);
    *q.lower = better(*q.lower, best, (row & kTile) != 0);
  }
};

// A block has 128 vectors, and every `parts`-th tile of the codes. A candidate is a 64-bit key, (sortable score,
// ~code), so that the largest key is the best score with the lowest code.
template <typename T>
struct VqSearch {
  typedef VqParams Params;
  typedef GemmShared<T> Shared;
  BT_CONST int kThreads = kGemmThreads;

  static BT_FN void write_candidate(Place at, BT_CONSTANT Params& p, BT_GLOBAL i64* candidates, i64 row, i64 part,
                                    VqBest own) {
    const u64 key = reduce_lanes<Max>(u64(sortable_bits(own.score)) << 32 | u64(~own.code), 2);
    if (row < p.rows && (at.rank & 1) == 0)
      candidates[(row * p.parts + part) * kCandidatesPerPart + (warp_of(at) & 1)] = i64(key);
  }

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* x,
                        BT_GLOBAL const void* codebook, BT_GLOBAL const float* half_norms, BT_GLOBAL i64* candidates) {
    const i64 bands = ceil_div(p.rows, kGemmRows);
    i64 part = at.block;
    const i64 band = pop_index(part, bands);
    VqBest upper = {-math::infinity(), 0}, lower = upper;
    const VqProblem problem = {&p, x, codebook, half_norms, &upper, &lower};
    for (i64 tile = part; tile * kGemmColumns < p.codes; tile += p.parts) {
      Place turn = at;
      turn.block = tile * bands + band;
      gemm<T, false>(turn, shared, problem, p.rows, p.depth);
    }
    const i64 row = band * kGemmRows + warp_of(at) / 2 * 2 * kTile + lane_of(at) / 2;
    write_candidate(at, p, candidates, row, part, upper);
    write_candidate(at, p, candidates, row + kTile, part, lower);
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
