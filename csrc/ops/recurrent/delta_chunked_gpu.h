// The delta rule on tensor cores, a chunk at a time, for bfloat16. In the terms of delta.h, let
//
//   N[i, j] = D[i, j] (k[i] . k[j]) for j < i      G = (I + N beta)^-1 N      P[i, j] = scale D[i, j] (q[i] . k[j]) for
//   j <= i
//
// Then r = y - G beta y, where y[i] = v[i] - a[i] S0^T k[i], and the backward's du = y' - G^T beta y' likewise. G and P
// do not depend on the state, so one launch finds them for all chunks, and a sweep in time is left with plain products.
//
// q and k enter those as they are stored, and their norms are factors of the sums. Every other operand enters as two
// bfloat16 terms, which hold 16 bits.
#pragma once
#include "gpu/tile.h"
#include "ops/recurrent/delta_gpu.h"

namespace bt {
namespace gpu {

BT_CONST int kChunkedKeys = 128, kChunkBands = kDeltaChunk / kFragment, kChunkedColumns = 64;

// For each of a chunk's tokens. The first three include the norm of the key or query that they go with.
struct ChunkFactors {
  alignas(16) float recall[kDeltaChunk];  // a[i], for S0^T k[i]
  float read[kDeltaChunk];                // scale a[i], for S0^T q[i]
  float write[kDeltaChunk];               // D[last, i], for k[i] u[i]^T
  float beta[kDeltaChunk], decay[kDeltaChunk], query_norm[kDeltaChunk], key_norm[kDeltaChunk];
  float whole_decay[kDeltaChunk];  // a[last], the same for all
};

// The rows at which a chunk's matrices start. Each has its two terms, one below the other.
BT_CONST int kSolveRows = 0, kReadRows = 2 * kDeltaChunk;

// What DeltaPrepare leaves for each slot and value head.
struct PreparedChunk {
  bf16 matrices[4 * kDeltaChunk][kDeltaChunk];  // G and P
  ChunkFactors factors;
};

typedef Tile<bf16, kDeltaChunk, kChunkedKeys> ChunkKeys;
struct TwoTerms {
  Fragment<bf16> first, second;
};

BT_FN TwoTerms in_two_terms(Sums f) {
  const Fragment<bf16> first = take_term(bf16(), f);
  return {first, rounded(bf16(), f)};
}

BT_FN void mma(Place at, BT_LOCAL Sums& sums, TwoTerms left, RightFragment<bf16> right) {
  mma(at, sums, left.first, right);
  mma(at, sums, left.second, right);
}

template <int kThreads, typename Tile>
BT_FN void fill_tokens(Place at, BT_SHARED Tile& tile, BT_GLOBAL const void* data, BT_CONSTANT Operand& t, i64 width,
                       TokenRange chunk, i64 head, i64 column) {
  const StridedRows rows = {offset(t, chunk.batch, chunk.begin, head), t.stride[1], int(chunk.end - chunk.begin)};
  fill_tile<kThreads>(at, tile, TileSource{data, &t, width}, rows, column);
}

// From a dense matrix of the tile's own shape.
template <int kThreads, typename T, int kRows, int kColumns>
BT_FN void copy_whole(Place at, BT_TILE tile, BT_GLOBAL const T* data) {
  copy_to_tile<kThreads>(at, tile, TileSource{data, nullptr, kColumns}, StridedRows{0, kColumns, kRows}, 0);
}

BT_FN void copy_factors(Place at, BT_SHARED ChunkFactors& to, BT_GLOBAL const ChunkFactors& from) {
  if (at.rank < int(sizeof(ChunkFactors) / sizeof(Words)))
    copy_async((BT_SHARED Words*)&to + at.rank, (BT_GLOBAL const Words*)&from + at.rank, true);
}

// A warp for each slot and value head. Lane j owns column j of the matrices.
struct DeltaPrepare {
  typedef DeltaParams Params;
  BT_CONST DType kFragments = kBF16;
  BT_CONST int kThreads = kWarp, kResidentBlocks = 12;
  enum Gram : int { kKeysByKeys, kQueriesByKeys, kQueriesByQueries, kGrams };

  struct Operands {
    ChunkKeys keys, queries;
  };
  struct Products {
    Tile<float, kDeltaChunk, kDeltaChunk> gram[kGrams];
    alignas(16) float coupling[kDeltaChunk][kDeltaChunk];  // N beta
  };
  struct Shared {
    union {
      Operands in;
      Products out;
    };
    alignas(16) float decay[kDeltaChunk], query_norm[kDeltaChunk], key_norm[kDeltaChunk];
  };

  static BT_FN void find_grams(Place at, BT_SHARED Shared& shared) {
    Sums sums[kGrams][kChunkBands][kChunkBands] = {};
    BT_ROLLED
    for (int d = 0; d < kChunkedKeys; d += kFragment) {
      BT_UNROLL
      for (int i = 0; i < kChunkBands; ++i) {
        const Fragment<bf16> keys = load_left(at, shared.in.keys, i * kFragment, d);
        const Fragment<bf16> queries = load_left(at, shared.in.queries, i * kFragment, d);
        mma(at, sums[kQueriesByQueries][i][i], queries, load_right_transposed(at, shared.in.queries, i * kFragment, d));
        BT_UNROLL
        for (int j = 0; j <= i; ++j) {
          const RightFragment<bf16> right = load_right_transposed(at, shared.in.keys, j * kFragment, d);
          mma(at, sums[kKeysByKeys][i][j], keys, right);
          mma(at, sums[kQueriesByKeys][i][j], queries, right);
        }
      }
    }
    barrier();
    BT_UNROLL
    for (int n = 0; n < kGrams * kChunkBands * kChunkBands; ++n) {
      const int gram = n / (kChunkBands * kChunkBands), i = n / kChunkBands % kChunkBands, j = n % kChunkBands;
      put_fragment(at, shared.out.gram[gram], i * kFragment, j * kFragment, sums[gram][i][j]);
    }
    barrier();
  }

  static BT_FN float norm_of(BT_CONSTANT Params& p, BT_SHARED Shared& shared, Gram gram, int token) {
    return p.normalise ? math::rsqrt(take_element(shared.out.gram[gram], token, token) + p.eps.value) : 1.0f;
  }

  static BT_FN void store_terms(BT_GLOBAL PreparedChunk& to, int row, int column, float value) {
    const bf16 first = to_bf16(value);
    to.matrices[row][column] = first;
    to.matrices[row + kDeltaChunk][column] = to_bf16(value - widen(first));
  }

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* q,
                        BT_GLOBAL const void* k, BT_GLOBAL const void* g, BT_GLOBAL const void* betas,
                        BT_GLOBAL const void* offsets, BT_GLOBAL void* prepared) {
    i64 slot = at.block;
    const i64 head = pop_index(slot, p.value_heads), key_head = fast_div(head * p.heads, p.value_heads);
    const TokenRange chunk = tokens_of_slot(p, offsets, slot);
    if (chunk.begin == chunk.end) return;
    BT_GLOBAL PreparedChunk& to = ((BT_GLOBAL PreparedChunk*)prepared)[at.block];
    touch(&to.factors.whole_decay[at.rank], 4);

    fill_tokens<kThreads>(at, shared.in.keys, k, p.k, p.key_size, chunk, key_head, 0);
    fill_tokens<kThreads>(at, shared.in.queries, q, p.q, p.key_size, chunk, key_head, 0);
    const int j = at.rank;
    const i64 token = chunk.begin + j;
    const bool exists = token < chunk.end;
    const float beta =
        exists ? read_float(betas, p.beta.dtype, offset(p.beta, chunk.batch, token) + head * p.beta.step) : 0.0f;
    const float decay =
        exists ? math::exp(read_float(g, p.g.dtype, offset(p.g, chunk.batch, token) + head * p.g.step)) : 1.0f;
    await_tiles();
    find_grams(at, shared);
    const float key_norm = norm_of(p, shared, kKeysByKeys, j), query_norm = norm_of(p, shared, kQueriesByQueries, j);
    shared.decay[j] = decay;
    shared.key_norm[j] = key_norm;
    shared.query_norm[j] = query_norm;
    barrier();

    // Down the column: `since` is D[i, j].
    float column[kDeltaChunk], since = 1.0f, from_start = 1.0f;
    BT_UNROLL
    for (int i = 0; i < kDeltaChunk; ++i) {
      since *= i > j ? shared.decay[i] : 1.0f;
      from_start *= i > j ? 1.0f : shared.decay[i];
      const float of_keys = take_element(shared.out.gram[kKeysByKeys], i, j) * shared.key_norm[i] * key_norm;
      const float of_query = take_element(shared.out.gram[kQueriesByKeys], i, j) * shared.query_norm[i] * key_norm;
      column[i] = i > j ? since * of_keys : 0.0f;
      shared.out.coupling[i][j] = column[i] * beta;
      store_terms(to, kReadRows + i, j, i >= j ? since * of_query * p.scale.value : 0.0f);
    }
    to.factors.recall[j] = from_start * key_norm;
    to.factors.read[j] = from_start * query_norm * p.scale.value;
    to.factors.write[j] = since * key_norm;
    to.factors.beta[j] = beta;
    to.factors.decay[j] = decay;
    to.factors.query_norm[j] = query_norm;
    to.factors.key_norm[j] = key_norm;
    to.factors.whole_decay[j] = shuffle(from_start, kDeltaChunk - 1);
    barrier();

    // G = N - N beta G, by forward substitution.
    BT_UNROLL
    for (int i = 0; i < kDeltaChunk; ++i) {
      BT_UNROLL
      for (int m = 1; m < i; ++m) column[i] = math::fma(-shared.out.coupling[i][m], column[m], column[i]);
      store_terms(to, kSolveRows + i, j, column[i]);
    }
  }
};

struct ChunkStage {
  ChunkKeys keys, queries;
  Tile<bf16, kDeltaChunk, kChunkedColumns> values;
  Tile<bf16, 4 * kDeltaChunk, kDeltaChunk> matrices;
  ChunkFactors factors;
};

struct ChunkSweepShared {
  ChunkStage stages[2];
  Tile<float, kDeltaChunk, kChunkedColumns> passing;  // between fragments and global memory
};

// What a chunked sweep needs beyond a recurrent one's buffers. Its `slots` hold the states transposed, as
// [slots, value heads, V in whole blocks, kChunkedKeys].
struct ChunkBuffers {
  BT_GLOBAL const PreparedChunk* prepared;
  BT_GLOBAL void* grad_v;
  BT_CONSTANT Operand* of_grad_v;
};

BT_CONST int kChunkSweepThreads = kChunkedColumns / kFragment * kWarp;

BT_FN i64 chunk_sweep_blocks(BT_CONSTANT DeltaParams& p) {
  return p.sequences * p.value_heads * ceil_div(p.value_size, kChunkedColumns);
}

// A warp owns 16 columns of the state, and holds them transposed. So are its tokens' values, and each product's sums
// are the left operand of the next, with no word between warps.
template <SweepKind kKind>
struct ChunkSweep {
  BT_CONST int kThreads = kChunkSweepThreads, kDepth = kChunkedKeys / kFragment;
  BT_CONST bool kBack = kKind == kAdjoints;

  struct State {
    Sums f[kDepth];
  };
  struct Tokens {
    Sums f[kChunkBands];
  };

  static BT_FN int own_column(Place at) { return warp_of(at) * kFragment; }

  static BT_FN Tokens scaled(Place at, Tokens tokens, BT_SHARED const float* factors, float sign = 1.0f) {
    BT_UNROLL
    for (int i = 0; i < kChunkBands * kLaneElements; ++i) {
      const int band = i / kLaneElements, e = i % kLaneElements;
      tokens.f[band].v[e] *= sign * factors[fragment_column(at) + band * kFragment + columns_along(e)];
    }
    return tokens;
  }

  // sums += tokens times the transpose of a lower triangular matrix, or going back, times the matrix itself.
  static BT_FN void add_triangular(Place at, BT_LOCAL Tokens& sums, Tokens tokens, BT_SHARED ChunkStage& stage,
                                   int top) {
    BT_UNROLL
    for (int from = 0; from < kChunkBands; ++from) {
      const TwoTerms left = in_two_terms(tokens.f[from]);
      BT_UNROLL
      for (int to = kBack ? 0 : from; to < (kBack ? from + 1 : kChunkBands); ++to) {
        BT_UNROLL
        for (int term = 0; term < 2; ++term) {
          const int row = top + term * kDeltaChunk;
          const RightFragment<bf16> right =
              kBack ? load_right(at, stage.matrices, row + from * kFragment, to * kFragment)
                    : load_right_transposed(at, stage.matrices, row + to * kFragment, from * kFragment);
          mma(at, sums.f[to], left.first, right);
          if (term == 0) mma(at, sums.f[to], left.second, right);
        }
      }
    }
  }

  // state += the outer products of the tokens with their keys or queries.
  static BT_FN void add_outer(Place at, BT_LOCAL State& state, Tokens tokens, BT_SHARED ChunkKeys& rows) {
    BT_UNROLL
    for (int band = 0; band < kChunkBands; ++band) {
      const TwoTerms left = in_two_terms(tokens.f[band]);
      BT_UNROLL
      for (int d = 0; d < kDepth; ++d) mma(at, state.f[d], left, load_right(at, rows, band * kFragment, d * kFragment));
    }
  }

  // Writes 32 rows of the warp's columns, whose transposes are two fragments.
  static BT_FN void store_rows(Place at, BT_SHARED ChunkSweepShared& shared, BT_LOCAL const Sums* f,
                               BT_GLOBAL void* data, BT_CONSTANT Operand& t, StridedRows rows, i64 strip, i64 width) {
    BT_UNROLL
    for (int band = 0; band < kChunkBands; ++band)
      put_transposed(at, shared.passing, band * kFragment, own_column(at), f[band]);
    warp_barrier();
    BT_ROLLED
    for (int top = 0; top < kDeltaChunk; top += kFragment) {
      const int row = top + lane_of(at) / 2, column = own_column(at) + at.rank % 2 * kPack;
      store(data, span(t, row_start(rows, row), strip + column, row < rows.count ? width : 0),
            take_pack(shared.passing, row, column));
    }
    warp_barrier();
  }

  static BT_FN void load_rows(Place at, BT_SHARED ChunkSweepShared& shared, BT_LOCAL Sums* f,
                              BT_GLOBAL const void* data, BT_CONSTANT Operand& t, StridedRows rows, i64 strip,
                              i64 width) {
    BT_ROLLED
    for (int top = 0; top < kDeltaChunk; top += kFragment) {
      const int row = top + lane_of(at) / 2, column = own_column(at) + at.rank % 2 * kPack;
      const Pack pack = load(data, span(t, row_start(rows, row), strip + column, row < rows.count ? width : 0));
      put_pack(shared.passing, row, column, round_to(kF32, pack));
    }
    warp_barrier();
    BT_UNROLL
    for (int band = 0; band < kChunkBands; ++band)
      f[band] = load_left_transposed(at, shared.passing, band * kFragment, own_column(at));
    warp_barrier();
  }

  // `to` is the block's share of the chunk's slot.
  static BT_FN void keep(Place at, BT_LOCAL const State& state, BT_GLOBAL float* to) {
    to += (own_column(at) + fragment_row(at)) * kChunkedKeys + fragment_column(at);
    BT_UNROLL
    for (int i = 0; i < kDepth * kLaneElements; i += 2) {
      const int d = i / kLaneElements, e = i % kLaneElements;
      BT_GLOBAL u64* pair = (BT_GLOBAL u64*)(to + rows_down(e) * kChunkedKeys + d * kFragment + columns_along(e));
      touch(pair, 8);
      *pair = bits_of_pair(state.f[d], e);
    }
  }

  // Advances the state by a chunk. Returns o, r or du, and leaves beta times the last two in `updates`.
  static BT_FN Tokens step(Place at, BT_SHARED ChunkStage& stage, BT_LOCAL State& state, BT_LOCAL Tokens& updates) {
    BT_SHARED const ChunkFactors& factors = stage.factors;
    Tokens recalled = {}, read = {}, values;
    BT_UNROLL
    for (int d = 0; d < kDepth; ++d) {
      const TwoTerms left = in_two_terms(state.f[d]);
      BT_UNROLL
      for (int band = 0; band < kChunkBands; ++band) {
        mma(at, recalled.f[band], left, load_right_transposed(at, stage.keys, band * kFragment, d * kFragment));
        if (kKind == kOutputs)
          mma(at, read.f[band], left, load_right_transposed(at, stage.queries, band * kFragment, d * kFragment));
      }
      BT_UNROLL
      for (int e = 0; e < kLaneElements; ++e) state.f[d].v[e] *= factors.whole_decay[0];
    }
    BT_UNROLL
    for (int band = 0; band < kChunkBands; ++band)
      values.f[band] = widened(load_left_transposed(at, stage.values, band * kFragment, own_column(at)));

    Tokens solved = scaled(at, recalled, kBack ? factors.write : factors.recall);
    if (kBack) {
      add_triangular(at, solved, values, stage, kReadRows);
    } else {
      BT_UNROLL
      for (int i = 0; i < kChunkBands * kLaneElements; ++i) {
        BT_LOCAL float& y = solved.f[i / kLaneElements].v[i % kLaneElements];
        y = values.f[i / kLaneElements].v[i % kLaneElements] - y;
      }
    }
    add_triangular(at, solved, scaled(at, solved, factors.beta, -1.0f), stage, kSolveRows);
    updates = scaled(at, solved, factors.beta);

    add_outer(at, state, kBack ? scaled(at, updates, factors.recall, -1.0f) : scaled(at, updates, factors.write),
              stage.keys);
    if (kBack) add_outer(at, state, scaled(at, values, factors.read), stage.queries);
    if (kKind != kOutputs) return solved;
    read = scaled(at, read, factors.read);
    add_triangular(at, read, updates, stage, kReadRows);
    return read;
  }

  static BT_FN void run(Place at, u32 block, BT_SHARED ChunkSweepShared& shared, BT_CONSTANT DeltaParams& p,
                        BT_LOCAL const SweepBuffers& b, BT_LOCAL const ChunkBuffers& more) {
    const int strips = ceil_div(int(p.value_size), kChunkedColumns), strip = pop_index(block, strips) * kChunkedColumns;
    const int head = pop_index(block, u32(p.value_heads)), key_head = head / (int(p.value_heads) / int(p.heads));
    const i64 sequence = block;
    const TokenRange tokens = tokens_of_sequence(p, b.offsets, sequence);
    if (!check_tokens(at, p, tokens, sequence, strip + head + at.rank == 0)) return;

    State state = {};
    BT_CONSTANT Operand& first_state = *b.of_first_state;
    BT_UNROLL
    for (int top = 0; top < kChunkedKeys; top += kDeltaChunk) {
      const StridedRows rows = {offset(first_state, sequence, head, top), first_state.stride[2], int(p.key_size) - top};
      if (first_state.dtype != kAbsent)
        load_rows(at, shared, state.f + top / kFragment, b.first_state, first_state, rows, strip, p.value_size);
    }

    // Each turn starts to copy a chunk, and works on the one before.
    const int chunks = int(ceil_div(tokens.end - tokens.begin, kDeltaChunk));
    const i64 first_entry = first_slot(p, tokens, sequence) * p.value_heads + head;
    for (int turn = 0; turn <= chunks; ++turn) {
      if (turn < chunks) {
        const int index = kBack ? chunks - 1 - turn : turn;
        const TokenRange chunk = nth_chunk(tokens, index);
        BT_SHARED ChunkStage& stage = shared.stages[turn & 1];
        BT_GLOBAL const PreparedChunk& prepared = more.prepared[first_entry + index * p.value_heads];
        fill_tokens<kThreads>(at, stage.keys, b.k, p.k, p.key_size, chunk, key_head, 0);
        if (kKind != kResiduals) fill_tokens<kThreads>(at, stage.queries, b.q, p.q, p.key_size, chunk, key_head, 0);
        fill_tokens<kThreads>(at, stage.values, b.values, *b.of_values, p.value_size, chunk, head, strip);
        copy_whole<kThreads>(at, stage.matrices, prepared.matrices[0]);
        copy_factors(at, stage.factors, prepared.factors);
      }
      if (turn > 0) {
        const int index = kBack ? chunks - turn : turn - 1;
        const TokenRange chunk = nth_chunk(tokens, index);
        const i64 entry = first_entry + index * p.value_heads;
        if (kKind != kOutputs) keep(at, state, b.slots + (entry * strips * kChunkedColumns + strip) * kChunkedKeys);
        Tokens updates;
        const Tokens results = step(at, shared.stages[~turn & 1], state, updates);
        BT_UNROLL
        for (int i = 0; i < (kBack ? 2 : 1); ++i) {
          BT_CONSTANT Operand& t = i == 0 ? *b.of_results : *more.of_grad_v;
          const StridedRows rows = {offset(t, chunk.batch, chunk.begin, head), t.stride[1],
                                    int(chunk.end - chunk.begin)};
          store_rows(at, shared, i == 0 ? results.f : updates.f, i == 0 ? b.results : more.grad_v, t, rows, strip,
                     p.value_size);
        }
      }
      await_tiles();
    }

    BT_CONSTANT Operand& last_state = *b.of_last_state;
    BT_UNROLL
    for (int top = 0; top < kChunkedKeys; top += kDeltaChunk) {
      const StridedRows rows = {offset(last_state, sequence, head, top), last_state.stride[2], int(p.key_size) - top};
      if (kKind != kResiduals && last_state.dtype != kAbsent)
        store_rows(at, shared, state.f + top / kFragment, b.last_state, last_state, rows, strip, p.value_size);
    }
  }
};

struct DeltaChunked {
  typedef DeltaParams Params;
  typedef ChunkSweepShared Shared;
  BT_CONST DType kFragments = kBF16;
  BT_CONST int kThreads = kChunkSweepThreads, kResidentBlocks = 2;

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* q,
                        BT_GLOBAL const void* k, BT_GLOBAL const void* v, BT_GLOBAL const void* initial,
                        BT_GLOBAL const void* offsets, BT_GLOBAL const void* prepared, BT_GLOBAL void* o,
                        BT_GLOBAL void* state) {
    const SweepBuffers buffers = {q, k,     v,       nullptr, nullptr,    initial, offsets,
                                  o, state, nullptr, &p.v,    &p.initial, &p.o,    &p.state};
    const ChunkBuffers more = {(BT_GLOBAL const PreparedChunk*)prepared, nullptr, nullptr};
    ChunkSweep<kOutputs>::run(at, u32(at.block), shared, p, buffers, more);
  }
};

BT_KERNEL(DeltaPrepare)
BT_KERNEL(DeltaChunked)

}  // namespace gpu
}  // namespace bt
