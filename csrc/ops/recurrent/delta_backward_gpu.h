// dS does not depend on S, so the forward sweep for S and the backward sweep for dS run in one launch. Given the states
// that they save, the chunks are independent. delta_backward_cpu.cpp has the equations.
#pragma once
#include "ops/recurrent/delta_gpu.h"

namespace bt {
namespace gpu {

struct DeltaWorkParams {
  DeltaBackwardParams base;
  Operand per_token;  // of the residuals and the adjoints: float32, like v
};

template <int kKeys>
struct DeltaSweeps {
  typedef DeltaWorkParams Params;
  typedef SweepShared<kKeys> Shared;
  BT_CONST int kThreads = kSweepThreads;

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& work, BT_GLOBAL const void* q,
                        BT_GLOBAL const void* k, BT_GLOBAL const void* v, BT_GLOBAL const void* g,
                        BT_GLOBAL const void* beta, BT_GLOBAL const void* initial, BT_GLOBAL const void* offsets,
                        BT_GLOBAL const void* grad, BT_GLOBAL const void* grad_state, BT_GLOBAL float* residuals,
                        BT_GLOBAL float* adjoints, BT_GLOBAL float* states, BT_GLOBAL float* grad_states,
                        BT_GLOBAL void* grad_initial) {
    BT_CONSTANT DeltaParams& p = work.base.in;
    if (at.block % 2 == 0) {
      const SweepBuffers buffers = {q,         k,       v,      g,    beta,       initial,         offsets,
                                    residuals, nullptr, states, &p.v, &p.initial, &work.per_token, &p.state};
      Sweep<kKeys, kResiduals>::run(at, at.block / 2, shared, p, buffers);
    } else {
      const SweepBuffers buffers = {q,
                                    k,
                                    grad,
                                    g,
                                    beta,
                                    grad_state,
                                    offsets,
                                    adjoints,
                                    grad_initial,
                                    grad_states,
                                    &p.o,
                                    &p.state,
                                    &work.per_token,
                                    &work.base.grad_initial};
      Sweep<kKeys, kAdjoints>::run(at, at.block / 2, shared, p, buffers);
    }
  }
};

// A block per chunk and key head, and eight lanes per token. The matrices that multiply its rows pass through shared
// memory in slabs of eight.
template <int kKeys>
struct DeltaChunkGradients {
  typedef DeltaWorkParams Params;
  typedef KeyRow<kKeys> Keys;
  typedef typename Keys::Share Share;
  BT_CONST int kThreads = 8 * kDeltaChunk, kShare = Keys::kShare, kPairs = kDeltaChunk / 8;

  struct Shared {
    alignas(16) float left[8][kKeys], right[8][kKeys];  // columns of S0 and dS1; later, rows of k and q
    float grad_o[8][kDeltaChunk], w[8][kDeltaChunk], u[8][kDeltaChunk];
    float decay[kDeltaChunk][kDeltaChunk + 1];  // D; later, each pair's share of g's gradient
    float grad_qk[kDeltaChunk][kDeltaChunk + 1], grad_kk[kDeltaChunk][kDeltaChunk + 1];
    float factors[kDeltaChunk], from_start[kDeltaChunk], until_end[kDeltaChunk], slots[kThreads / kWarp];
  };

  // S0 dO, S0 w and dS1 u for the thread's token, and its products dO . u and w . u with every eighth token.
  struct Terms {
    float of_o[kShare], of_w[kShare], of_u[kShare], o_by_u[kPairs], w_by_u[kPairs];
  };

  static BT_FN void add_slab(Place at, BT_SHARED Shared& shared, BT_LOCAL Terms& terms) {
    for (int e = 0; e < 8; ++e) {
      const float grad_o = shared.grad_o[e][at.rank / 8], w = shared.w[e][at.rank / 8], u = shared.u[e][at.rank / 8];
      BT_UNROLL
      for (int i = 0; i < kShare; ++i) {
        terms.of_o[i] += grad_o * shared.left[e][Keys::column(at, i)];
        terms.of_w[i] += w * shared.left[e][Keys::column(at, i)];
        terms.of_u[i] += u * shared.right[e][Keys::column(at, i)];
      }
      BT_UNROLL
      for (int i = 0; i < kPairs; ++i) {
        terms.o_by_u[i] += grad_o * shared.u[e][8 * i + at.rank % 8];
        terms.w_by_u[i] += w * shared.u[e][8 * i + at.rank % 8];
      }
    }
  }

  static BT_FN Share read_row(Place at, BT_CONSTANT DeltaParams& p, BT_GLOBAL const void* data, BT_CONSTANT Operand& t,
                              i64 batch, i64 token, i64 head, i64 width) {
    return Keys::prepare(p, Keys::fetch_row(at, data, t, offset(t, batch, token, head), width), t.dtype);
  }

  // Takes a gradient back through the normalisation, and stores it.
  static BT_FN void finish(Place at, BT_CONSTANT DeltaParams& p, Share row, Share grad, BT_GLOBAL void* data,
                           BT_CONSTANT Operand& t, i64 first, i64 width) {
    float along = 0.0f;
    BT_UNROLL
    for (int i = 0; i < kShare; ++i) along += row.v[i] * grad.v[i];
    along = reduce_lanes<Sum>(along, 8);
    BT_UNROLL
    for (int i = 0; i < kShare; i += kPack) {
      Pack pack;
      BT_UNROLL
      for (int j = 0; j < kPack; ++j)
        pack.v[j] = p.normalise ? row.norm * (grad.v[i + j] - along * row.v[i + j]) : grad.v[i + j];
      store(data, span(t, first, Keys::column(at, i), width), pack);
    }
  }

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& work, BT_GLOBAL const void* q,
                        BT_GLOBAL const void* k, BT_GLOBAL const void* g, BT_GLOBAL const void* betas,
                        BT_GLOBAL const void* offsets, BT_GLOBAL const void* grad, BT_GLOBAL const float* residuals,
                        BT_GLOBAL const float* adjoints, BT_GLOBAL const float* states,
                        BT_GLOBAL const float* grad_states, BT_GLOBAL void* grad_q, BT_GLOBAL void* grad_k,
                        BT_GLOBAL void* grad_v, BT_GLOBAL void* grad_g, BT_GLOBAL void* grad_beta) {
    BT_CONSTANT DeltaBackwardParams& out = work.base;
    BT_CONSTANT DeltaParams& p = out.in;
    i64 slot = at.block;
    const int key_head = int(pop_index(slot, p.heads)), group = int(fast_div(p.value_heads, p.heads));
    const TokenRange chunk = tokens_of_slot(p, offsets, slot);
    if (chunk.begin == chunk.end) return;
    const int own = at.rank / 8, part = at.rank % 8, count = int(chunk.end - chunk.begin);
    const i64 batch = chunk.batch, token = chunk.begin + own, width = own < count ? p.key_size : 0;

    Share grad_query = {}, grad_key = {};
    for (int head = key_head * group; head < (key_head + 1) * group; ++head) {
      const float beta = load_one(betas, p.beta.dtype, offset(p.beta, batch, token) + head * p.beta.step, own < count);
      if (part == 0)
        shared.factors[own] =
            math::exp(load_one(g, p.g.dtype, offset(p.g, batch, token) + head * p.g.step, own < count));
      barrier();
      float running = 1.0f;
      for (int i = 0; i < kDeltaChunk && at.rank < kDeltaChunk; ++i) {
        if (i > at.rank) running *= shared.factors[i];
        shared.decay[i][at.rank] = i >= at.rank ? running : 0.0f;
      }

      // Along the value columns.
      Terms terms = {};
      float across = 0.0f, along_beta = 0.0f;
      const i64 state_row = ((slot * p.value_heads + head) * p.key_size + at.rank) * p.value_size;
      for (i64 column = 0; column < p.value_size; column += 8) {
        const Span from = {state_row + column, 1, at.rank < p.key_size ? p.value_size - column : 0, kF32, 1};
        const Pack state = load(states, from), grad_state = load(grad_states, from);
        const bool exists = own < count && column + part < p.value_size;
        const i64 index = offset(work.per_token, batch, token, head) + column + part;
        const float r = exists ? residuals[index] : 0.0f, adjoint = exists ? adjoints[index] : 0.0f;
        shared.grad_o[part][own] =
            p.scale.value *
            load_one(grad, p.o.dtype, offset(p.o, batch, token, head) + (column + part) * p.o.step, exists);
        shared.w[part][own] = beta * adjoint;
        shared.u[part][own] = beta * r;
        along_beta += adjoint * r;
        store_one(grad_v, out.grad_v.dtype, index, beta * adjoint, exists);
        BT_UNROLL
        for (int e = 0; e < 8; ++e) {
          if (at.rank >= kKeys) break;
          shared.left[e][at.rank] = state.v[e];
          shared.right[e][at.rank] = grad_state.v[e];
          across += state.v[e] * grad_state.v[e];
        }
        barrier();
        add_slab(at, shared, terms);
        barrier();
      }
      const i64 gate = offset(out.grad_g, batch, token) + head;
      store_one(grad_beta, out.grad_beta.dtype, gate, reduce_lanes<Sum>(along_beta, 8), own < count && part == 0);

      // The terms that pass through a state.
      const float since_start = shared.factors[0] * shared.decay[own][0],
                  until_end = shared.decay[kDeltaChunk - 1][own];
      across *= shared.factors[0] * shared.decay[kDeltaChunk - 1][0];
      float started = 0.0f, ended = 0.0f;
      const Share key = read_row(at, p, k, p.k, batch, token, key_head, width);
      BT_UNROLL
      for (int i = 0; i < kShare; ++i) {
        grad_key.v[i] += until_end * terms.of_u[i] - since_start * terms.of_w[i];
        started -= key.v[i] * terms.of_w[i];
        ended += key.v[i] * terms.of_u[i];
      }
      const Share query = read_row(at, p, q, p.q, batch, token, key_head, width);
      BT_UNROLL
      for (int i = 0; i < kShare; ++i) {
        grad_query.v[i] += since_start * terms.of_o[i];
        started += query.v[i] * terms.of_o[i];
      }
      started = reduce_lanes<Sum>(started, 8);
      ended = reduce_lanes<Sum>(ended, 8);
      if (part == 0) {
        shared.from_start[own] = since_start * started;
        shared.until_end[own] = until_end * ended;
      }
      BT_UNROLL
      for (int i = 0; i < kPairs; ++i) {
        const int other = 8 * i + part;
        shared.grad_qk[own][other] = terms.o_by_u[i] * shared.decay[own][other];
        shared.grad_kk[own][other] = other < own ? -terms.w_by_u[i] * shared.decay[own][other] : 0.0f;
      }
      across = reduce_block<Sum, kThreads>(at, shared.slots, across);

      // The terms between two tokens of the chunk.
      for (int slab = 0; slab < count; slab += 8) {
        BT_UNROLL
        for (int i = 0; i < kShare; ++i) {
          if (own / 8 != slab / 8) break;
          shared.left[own % 8][Keys::column(at, i)] = key.v[i];
          shared.right[own % 8][Keys::column(at, i)] = query.v[i];
        }
        barrier();
        for (int other = slab; other < min(slab + 8, count); ++other) {
          const float qk = shared.grad_qk[own][other], kk = shared.grad_kk[own][other];
          const float kq = shared.grad_qk[other][own], both = kk + shared.grad_kk[other][own];
          float pair = 0.0f;
          BT_UNROLL
          for (int i = 0; i < kShare; ++i) {
            const float other_key = shared.left[other % 8][Keys::column(at, i)];
            grad_query.v[i] += qk * other_key;
            grad_key.v[i] += both * other_key + kq * shared.right[other % 8][Keys::column(at, i)];
            pair += (qk * query.v[i] + kk * key.v[i]) * other_key;
          }
          pair = reduce_lanes<Sum>(pair, 8);
          if (part == 0) shared.decay[own][other] = pair;
        }
        barrier();
      }

      float spanning = 0.0f;
      for (int i = part; i < count; i += 8) {
        spanning += i < own ? shared.until_end[i] : shared.from_start[i];
        for (int j = 0; j < own && i >= own; ++j) spanning += shared.decay[i][j];
      }
      store_one(grad_g, out.grad_g.dtype, gate, across + reduce_lanes<Sum>(spanning, 8), own < count && part == 0);
    }
    finish(at, p, read_row(at, p, q, p.q, batch, token, key_head, width), grad_query, grad_q, out.grad_q,
           offset(out.grad_q, batch, token, key_head), width);
    finish(at, p, read_row(at, p, k, p.k, batch, token, key_head, width), grad_key, grad_k, out.grad_k,
           offset(out.grad_k, batch, token, key_head), width);
  }
};

BT_KERNEL(DeltaSweeps<64>)
BT_KERNEL(DeltaSweeps<128>)
BT_KERNEL(DeltaSweeps<256>)
BT_KERNEL(DeltaChunkGradients<64>)
BT_KERNEL(DeltaChunkGradients<128>)
BT_KERNEL(DeltaChunkGradients<256>)

}  // namespace gpu
}  // namespace bt
