// delta_backward_gpu.h on tensor cores.
#pragma once
#include "ops/recurrent/delta_backward_gpu.h"
#include "ops/recurrent/delta_chunked_gpu.h"

namespace bt {
namespace gpu {

// Even blocks sweep forward for S, and odd ones back for dS, which also gives v's gradient.
struct DeltaChunkedSweeps {
  typedef DeltaWorkParams Params;
  BT_CONST DType kFragments = kBF16;
  BT_CONST int kThreads = kChunkSweepThreads, kResidentBlocks = 2;
  typedef ChunkSweepShared Shared;

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& work, BT_GLOBAL const void* q,
                        BT_GLOBAL const void* k, BT_GLOBAL const void* v, BT_GLOBAL const void* initial,
                        BT_GLOBAL const void* offsets, BT_GLOBAL const void* prepared, BT_GLOBAL const void* grad,
                        BT_GLOBAL const void* grad_state, BT_GLOBAL void* residuals, BT_GLOBAL void* adjoints,
                        BT_GLOBAL float* states, BT_GLOBAL float* grad_states, BT_GLOBAL void* grad_v,
                        BT_GLOBAL void* grad_initial) {
    BT_CONSTANT DeltaParams& p = work.base.in;
    const ChunkBuffers more = {(BT_GLOBAL const PreparedChunk*)prepared, grad_v, &work.base.grad_v};
    if (at.block % 2 != 0) {
      const SweepBuffers buffers = {q,
                                    k,
                                    grad,
                                    nullptr,
                                    nullptr,
                                    grad_state,
                                    offsets,
                                    adjoints,
                                    grad_initial,
                                    grad_states,
                                    &p.o,
                                    &p.state,
                                    &work.per_token,
                                    &work.base.grad_initial};
      ChunkSweep<kAdjoints>::run(at, u32(at.block / 2), shared, p, buffers, more);
    } else {
      const SweepBuffers buffers = {q,         k,       v,      nullptr, nullptr,    initial,         offsets,
                                    residuals, nullptr, states, &p.v,    &p.initial, &work.per_token, &p.state};
      ChunkSweep<kResiduals>::run(at, u32(at.block / 2), shared, p, buffers, more);
    }
  }
};

// A block for each chunk and key head. Each warp owns 16 features of the gradients of q and k. With their norms among
// the factors, and q and k as they are stored:
//
//   H[i, j] = scale D[i, j] beta[j] (dO[i] . r[j]) for j <= i      J[i, j] = -D[i, j] beta[i] beta[j] (du[i] . r[j])
//   for j < i
//
//   dq = read dO S0^T + H k      dk = beta (write r dS1^T - recall du S0^T) + H^T q + (J + J^T) k
struct DeltaChunkedGradients {
  typedef DeltaWorkParams Params;
  BT_CONST DType kFragments = kBF16;
  BT_CONST int kWarps = kChunkedKeys / kFragment, kThreads = kWarps * kWarp, kResidentBlocks = 1;

  // Along the values.
  BT_CONST int kSlab = 32, kFillers = kDeltaChunk * kSlab / kPack;  // the threads that its tokens have packs for
  struct Slab {
    Tile<float, kSlab, kChunkedKeys> state, grad_state;
    Tile<float, kDeltaChunk, kSlab> adjoints, residuals;
    Tile<bf16, kDeltaChunk, kSlab> grad;
  };
  struct Shared {
    ChunkKeys queries, keys;
    union {
      Slab slab;
      Tile<float, kDeltaChunk, kChunkedKeys> out;
    };
    Tile<bf16, kDeltaChunk, kDeltaChunk> pairs[2];  // H and J
    ChunkFactors factors;
    // Rows of 40 floats put a fragment's pairs in distinct banks.
    alignas(16) float decay[kDeltaChunk][40], spanned[2][kDeltaChunk][40];  // D, and each pair's share of g's gradient
    float of_queries[kWarps][kDeltaChunk], of_keys[kWarps][kDeltaChunk];    // each warp's part of a sum for each token
    float across[kWarps], grad_beta[kDeltaChunk];
  };

  struct Tokens {
    Sums f[kChunkBands];
  };

  // The sums over the values: dO S0^T, du S0^T and r dS1^T for the warp's features, its fragment of dO r^T or du r^T,
  // and the lane's part of S0 . dS1.
  struct Terms {
    Tokens of_grad, of_adjoints, of_residuals;
    Sums pairs;
    float across;
  };

  // The first four warps each have a fragment of H, and the others one of J.
  static BT_FN int pair_kind(Place at) { return warp_of(at) / 4; }
  static BT_FN int pair_top(Place at) { return warp_of(at) / 2 % 2 * kFragment; }
  static BT_FN int pair_left(Place at) { return warp_of(at) % 2 * kFragment; }
  static BT_FN int own_column(Place at) { return warp_of(at) * kFragment; }

  // sums += left right, where `right` has the layout of a right operand.
  static BT_FN void add_product(Place at, BT_LOCAL Sums& sums, Fragment<bf16> left, TwoTerms right) {
    mma(at, sums, left, RightFragment<bf16>{right.first});
    mma(at, sums, left, RightFragment<bf16>{right.second});
  }

  static BT_FN void add_product(Place at, BT_LOCAL Sums& sums, TwoTerms left, TwoTerms right) {
    add_product(at, sums, left.first, right);
    mma(at, sums, left.second, RightFragment<bf16>{right.first});
  }

  // The terms of g's gradient are far larger than their sum, so these products keep 16 bits too.
  static BT_FN void add_slab(Place at, BT_SHARED Slab& slab, BT_LOCAL Terms& terms) {
    BT_UNROLL
    for (int d = 0; d < kSlab; d += kFragment) {
      const Sums state = load_right(at, slab.state, d, own_column(at)).held;
      const Sums grad_state = load_right(at, slab.grad_state, d, own_column(at)).held;
      BT_UNROLL
      for (int e = 0; e < kLaneElements; ++e) terms.across += state.v[e] * grad_state.v[e];
      const TwoTerms residuals =
          in_two_terms(load_right_transposed(at, from_row(slab.residuals, pair_left(at)), 0, d).held);
      BT_UNROLL
      for (int band = 0; band < kChunkBands; ++band) {
        const int top = band * kFragment;
        const Fragment<bf16> grad = load_left(at, slab.grad, top, d);
        const TwoTerms adjoints = in_two_terms(load_left(at, slab.adjoints, top, d));
        add_product(at, terms.of_grad.f[band], grad, in_two_terms(state));
        add_product(at, terms.of_adjoints.f[band], adjoints, in_two_terms(state));
        add_product(at, terms.of_residuals.f[band], in_two_terms(load_left(at, slab.residuals, top, d)),
                    in_two_terms(grad_state));
        if (top == pair_top(at) && pair_kind(at) == 0) add_product(at, terms.pairs, grad, residuals);
        if (top == pair_top(at) && pair_kind(at) == 1) add_product(at, terms.pairs, adjoints, residuals);
      }
    }
  }

  // Leaves in `sums` each token's dot product of `f` with its row of the tile, over the warp's features.
  static BT_FN void put_row_dots(Place at, BT_SHARED float* sums, BT_SHARED ChunkKeys& tile, Tokens f, bool adds) {
    BT_UNROLL
    for (int band = 0; band < kChunkBands; ++band) {
      const Sums rows = widened(load_left(at, tile, band * kFragment, own_column(at)));
      BT_UNROLL
      for (int lower = 0; lower < 2; ++lower) {
        float dot = 0.0f;
        BT_UNROLL
        for (int j = 0; j < 4; ++j) dot += rows.v[in_row(lower, j)] * f.f[band].v[in_row(lower, j)];
        dot = reduce_fragment_row<Sum>(dot);
        BT_SHARED float& sum = sums[band * kFragment + 8 * lower + fragment_row(at)];
        if (fragment_column(at) == 0) sum = adds ? sum + dot : dot;
      }
    }
  }

  // Adds the terms that pass through a state. Their dot products with q and k are what starts at S0 and ends at S1.
  static BT_FN void add_state_terms(Place at, BT_SHARED Shared& shared, BT_LOCAL Terms& terms, BT_LOCAL Tokens& grad_q,
                                    BT_LOCAL Tokens& grad_k) {
    BT_SHARED const ChunkFactors& factors = shared.factors;
    BT_UNROLL
    for (int i = 0; i < kChunkBands * kLaneElements; ++i) {
      const int band = i / kLaneElements, e = i % kLaneElements,
                token = band * kFragment + rows_down(e) + fragment_row(at);
      grad_q.f[band].v[e] += terms.of_grad.f[band].v[e] *= factors.read[token];
      grad_k.f[band].v[e] += terms.of_adjoints.f[band].v[e] *= -factors.beta[token] * factors.recall[token];
      grad_k.f[band].v[e] += terms.of_residuals.f[band].v[e] *= factors.beta[token] * factors.write[token];
    }
    put_row_dots(at, shared.of_queries[warp_of(at)], shared.queries, terms.of_grad, false);
    put_row_dots(at, shared.of_queries[warp_of(at)], shared.keys, terms.of_adjoints, true);
    put_row_dots(at, shared.of_keys[warp_of(at)], shared.keys, terms.of_residuals, false);
    const float across = reduce_lanes<Sum>(terms.across, kWarp);
    if (lane_of(at) == 0) shared.across[warp_of(at)] = across * factors.whole_decay[0];
  }

  // From the warp's fragment of dO r^T or du r^T to that of H or J. `gram` is the same fragment of q k^T or k k^T.
  static BT_FN void put_pairs(Place at, BT_SHARED Shared& shared, BT_CONSTANT DeltaParams& p, Sums pairs, Sums gram) {
    BT_SHARED const ChunkFactors& factors = shared.factors;
    const int kind = pair_kind(at);
    BT_UNROLL
    for (int e = 0; e < kLaneElements; ++e) {
      const int i = pair_top(at) + fragment_row(at) + rows_down(e);
      const int j = pair_left(at) + fragment_column(at) + columns_along(e);
      if (kind == 1 && i == j) shared.grad_beta[i] = pairs.v[e];
      const float of_row = kind == 1 ? -factors.beta[i] * factors.key_norm[i] : p.scale.value * factors.query_norm[i];
      const float of_column = factors.beta[j] * factors.key_norm[j];
      pairs.v[e] = j <= i - kind ? pairs.v[e] * of_row * of_column * shared.decay[i][j] : 0.0f;
      shared.spanned[kind][i][j] = pairs.v[e] * gram.v[e];
    }
    put_fragment(at, from_row(shared.pairs[kind], pair_top(at)), 0, pair_left(at), rounded(bf16(), pairs));
  }

  static BT_FN void add_pair_terms(Place at, BT_SHARED Shared& shared, BT_LOCAL Tokens& grad_q,
                                   BT_LOCAL Tokens& grad_k) {
    BT_UNROLL
    for (int other = 0; other < kDeltaChunk; other += kFragment) {
      const RightFragment<bf16> keys = load_right(at, shared.keys, other, own_column(at));
      const RightFragment<bf16> queries = load_right(at, shared.queries, other, own_column(at));
      BT_UNROLL
      for (int band = 0; band < kChunkBands; ++band) {
        const int top = band * kFragment;
        if (other <= top) {
          mma(at, grad_q.f[band], load_left(at, shared.pairs[0], top, other), keys);
          mma(at, grad_k.f[band], load_left(at, shared.pairs[1], top, other), keys);
        }
        if (other >= top) {
          mma(at, grad_k.f[band], load_left_transposed(at, shared.pairs[0], other, top), queries);
          mma(at, grad_k.f[band], load_left_transposed(at, shared.pairs[1], other, top), keys);
        }
      }
    }
  }

  // The gradient of a token's g is the sum of the terms whose decay spans it. Eight lanes share a token.
  static BT_FN float gradient_of_decay(Place at, BT_SHARED Shared& shared) {
    const int own = at.rank / 8, part = at.rank % 8;
    float sum = shared.across[part];
    for (int i = 0; i < kDeltaChunk; ++i) {
      sum += i < own ? shared.of_keys[part][i] : shared.of_queries[part][i];
      for (int j = part; j < own && i >= own; j += 8) sum += shared.spanned[0][i][j] + shared.spanned[1][i][j];
    }
    return reduce_lanes<Sum>(sum, 8);
  }

  // Takes a gradient back through the normalisation, and stores it. `along` has its dot products with the rows.
  static BT_FN void finish(Place at, BT_SHARED Shared& shared, BT_CONSTANT DeltaParams& p, Tokens grad,
                           BT_SHARED ChunkKeys& rows, BT_SHARED float (&along)[kWarps][kDeltaChunk],
                           BT_SHARED const float* norms, BT_GLOBAL void* data, BT_CONSTANT Operand& t, TokenRange chunk,
                           int key_head) {
    barrier();
    put_row_dots(at, along[warp_of(at)], rows, grad, false);
    BT_UNROLL
    for (int band = 0; band < kChunkBands; ++band)
      put_fragment(at, shared.out, band * kFragment, own_column(at), grad.f[band]);
    barrier();
    BT_ROLLED
    for (int i = at.rank; i < kDeltaChunk * kChunkedKeys / kPack; i += kThreads) {
      const TileCell cell = nth_pack<kChunkedKeys>(i);
      Pack pack = take_pack(shared.out, cell.row, cell.column);
      if (p.normalise) {
        const Pack row = take_pack(rows, cell.row, cell.column);
        float dot = 0.0f;
        BT_UNROLL
        for (int warp = 0; warp < kWarps; ++warp) dot += along[warp][cell.row];
        BT_UNROLL
        for (int j = 0; j < kPack; ++j) pack.v[j] -= dot * norms[cell.row] * norms[cell.row] * row.v[j];
      }
      const i64 token = chunk.begin + cell.row;
      store(data, span(t, offset(t, chunk.batch, token, key_head), cell.column, token < chunk.end ? p.key_size : 0),
            pack);
    }
  }

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& work, BT_GLOBAL const void* q,
                        BT_GLOBAL const void* k, BT_GLOBAL const void* offsets, BT_GLOBAL const void* prepared,
                        BT_GLOBAL const void* grad, BT_GLOBAL const void* residuals, BT_GLOBAL const void* adjoints,
                        BT_GLOBAL const float* states, BT_GLOBAL const float* grad_states, BT_GLOBAL void* grad_q,
                        BT_GLOBAL void* grad_k, BT_GLOBAL void* grad_g, BT_GLOBAL void* grad_beta) {
    BT_CONSTANT DeltaBackwardParams& out = work.base;
    BT_CONSTANT DeltaParams& p = out.in;
    u32 slot = u32(at.block);
    const int key_head = pop_index(slot, u32(p.heads)), group = int(p.value_heads) / int(p.heads);
    const TokenRange chunk = tokens_of_slot(p, offsets, slot);
    if (chunk.begin == chunk.end) return;

    fill_tokens<kThreads>(at, shared.queries, q, p.q, p.key_size, chunk, key_head, 0);
    fill_tokens<kThreads>(at, shared.keys, k, p.k, p.key_size, chunk, key_head, 0);
    Tokens grad_queries = {}, grad_keys = {};
    for (int head = key_head * group; head < (key_head + 1) * group; ++head) {
      const i64 entry = slot * p.value_heads + head;
      Terms terms = {};
      for (int column = 0; column < p.value_size; column += kSlab) {
        const i64 kept = (entry * round_up(p.value_size, kChunkedColumns) + column) * kChunkedKeys;
        barrier();
        if (column == 0) copy_factors(at, shared.factors, ((BT_GLOBAL const PreparedChunk*)prepared)[entry].factors);
        copy_whole<kThreads>(at, shared.slab.state, states + kept);
        copy_whole<kThreads>(at, shared.slab.grad_state, grad_states + kept);
        if (at.rank < kFillers) {
          fill_tokens<kFillers>(at, shared.slab.grad, grad, p.o, p.value_size, chunk, head, column);
          fill_tokens<kFillers>(at, shared.slab.adjoints, adjoints, work.per_token, p.value_size, chunk, head, column);
          fill_tokens<kFillers>(at, shared.slab.residuals, residuals, work.per_token, p.value_size, chunk, head,
                                column);
        }
        await_tiles();
        add_slab(at, shared.slab, terms);
      }

      if (warp_of(at) == 0) {
        float since = 1.0f;
        for (int i = 0; i < kDeltaChunk; ++i)
          shared.decay[i][at.rank] = since *= i > at.rank ? shared.factors.decay[i] : 1.0f;
      }
      add_state_terms(at, shared, terms, grad_queries, grad_keys);
      Sums gram = {};
      BT_UNROLL
      for (int d = 0; d < kChunkedKeys; d += kFragment) {
        mma(at, gram, load_left(at, from_row(pair_kind(at) ? shared.keys : shared.queries, pair_top(at)), 0, d),
            load_right_transposed(at, from_row(shared.keys, pair_left(at)), 0, d));
      }
      barrier();
      put_pairs(at, shared, p, terms.pairs, gram);
      barrier();
      add_pair_terms(at, shared, grad_queries, grad_keys);

      const float grad_decay = gradient_of_decay(at, shared);
      const i64 token = chunk.begin + at.rank / 8, gate = offset(out.grad_g, chunk.batch, token) + head;
      if (token < chunk.end && at.rank % 8 == 0) {
        write_element(grad_g, out.grad_g.dtype, gate, grad_decay);
        write_element(grad_beta, out.grad_beta.dtype, gate, float(shared.grad_beta[at.rank / 8]));
      }
    }
    finish(at, shared, p, grad_queries, shared.queries, shared.of_queries, shared.factors.query_norm, grad_q,
           out.grad_q, chunk, key_head);
    finish(at, shared, p, grad_keys, shared.keys, shared.of_keys, shared.factors.key_norm, grad_k, out.grad_k, chunk,
           key_head);
  }
};

BT_KERNEL(DeltaChunkedSweeps)
BT_KERNEL(DeltaChunkedGradients)

}  // namespace gpu
}  // namespace bt
