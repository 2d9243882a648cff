// The delta rule as a recurrence whose state never leaves the registers: for decoding, and where delta_chunked_gpu.h
// has no tensor cores to use. kKeys is the key size, rounded up to 64, 128 or 256.
#pragma once
#include "gpu/collectives.h"
#include "gpu/element.h"
#include "ops/recurrent/delta.h"

namespace bt {
namespace gpu {

BT_CONST int kDeltaMostKeys = 256;

// Eight lanes share a row of q or k, and take its packs in turns.
template <int kKeys>
struct KeyRow {
  BT_CONST int kPacks = kKeys / (8 * kPack), kShare = kPacks * kPack;
  struct Fetched {
    RawPack raw[kPacks];
  };
  struct Share {
    float v[kShare];
    float norm;
  };

  static BT_FN int column(Place at, int i) { return i / kPack * 8 * kPack + at.rank % 8 * kPack + i % kPack; }

  static BT_FN Fetched fetch_row(Place at, BT_GLOBAL const void* data, BT_CONSTANT Operand& t, i64 row, i64 width) {
    Fetched fetched;
    BT_UNROLL
    for (int i = 0; i < kPacks; ++i) fetched.raw[i] = load_raw(data, span(t, row, column(at, i * kPack), width));
    return fetched;
  }

  static BT_FN Share prepare(BT_CONSTANT DeltaParams& p, Fetched fetched, DType dtype) {
    Share share;
    float squares = 0.0f;
    BT_UNROLL
    for (int pack = 0; pack < kPacks; ++pack) {
      const Pack values = unpack(fetched.raw[pack], dtype);
      BT_UNROLL
      for (int i = 0; i < kPack; ++i) {
        share.v[pack * kPack + i] = values.v[i];
        squares += values.v[i] * values.v[i];
      }
    }
    share.norm = p.normalise ? math::rsqrt(reduce_lanes<Sum>(squares, 8) + p.eps.value) : 1.0f;
    BT_UNROLL
    for (int i = 0; i < kShare; ++i) share.v[i] *= share.norm;
    return share;
  }
};

BT_FN bool is_valid(BT_CONSTANT DeltaParams& p, TokenRange s, i64 sequence) {
  return (sequence > 0 ? s.begin >= 0 : s.begin == 0) && s.begin <= s.end && s.end <= p.length;
}

// The same, and if they are not, a thread that `reports` says so.
BT_FN bool check_tokens(Place at, BT_CONSTANT DeltaParams& p, TokenRange s, i64 sequence, bool reports) {
  if (is_valid(p, s, sequence)) return true;
  if (reports) {
    report(at, "brotensor::gated_delta_rule: cu_seqlens must rise from 0 to at most the length, got ",
           s.begin < 0 || (sequence == 0 && s.begin > 0) ? s.begin : s.end);
  }
  return false;
}

// Each chunk has a slot in the workspaces. Packed sequences find theirs without a scan, and leave gaps.
BT_FN i64 first_slot(BT_CONSTANT DeltaParams& p, TokenRange s, i64 sequence) {
  return p.offsets.dtype == kAbsent ? sequence * ceil_div(p.length, kDeltaChunk) : s.begin / kDeltaChunk + sequence;
}

BT_FN i64 slot_count(BT_CONSTANT DeltaParams& p) {
  const TokenRange past_the_end = {0, p.length, p.length};
  return first_slot(p, past_the_end, p.sequences);
}

BT_FN TokenRange nth_chunk(TokenRange s, i64 index) {
  return {s.batch, s.begin + index * kDeltaChunk, min(s.begin + (index + 1) * kDeltaChunk, s.end)};
}

// None for a gap, or in a sequence whose offsets are out of range.
BT_FN TokenRange tokens_of_slot(BT_CONSTANT DeltaParams& p, BT_GLOBAL const void* offsets, i64 slot) {
  i64 sequence = 0;
  for (i64 high = p.sequences; high - sequence > 1;) {
    const i64 middle = (sequence + high) / 2;
    if (first_slot(p, tokens_of_sequence(p, offsets, middle), middle) <= slot) {
      sequence = middle;
    } else {
      high = middle;
    }
  }
  const TokenRange s = tokens_of_sequence(p, offsets, sequence);
  if (!is_valid(p, s, sequence)) return {};
  const TokenRange chunk = nth_chunk(s, slot - first_slot(p, s, sequence));
  return chunk.begin >= s.begin && chunk.begin < s.end ? chunk : TokenRange{};
}

// A block owns 32 columns of one state, and four lanes share a column. Tokens pass through shared memory eight at a
// time, and the next eight are fetched meanwhile.
BT_CONST int kSweepThreads = 128, kSweepColumns = 32, kSweepTokens = 8;

BT_FN i64 sweep_blocks(BT_CONSTANT DeltaParams& p) {
  return p.sequences * p.value_heads * ceil_div(p.value_size, kSweepColumns);
}

// What a sweep gives for each token: o; r; or, going back in time with dS for a state and dO for values, du.
enum SweepKind : int { kOutputs, kResiduals, kAdjoints };

struct SweepBuffers {
  BT_GLOBAL const void *q, *k, *values, *g, *beta, *first_state, *offsets;
  BT_GLOBAL void *results, *last_state;
  BT_GLOBAL float* slots;  // [slots, value heads, K, V]: the state with which the sweep enters each chunk
  BT_CONSTANT Operand *of_values, *of_first_state, *of_results, *of_last_state;
};

template <int kKeys>
struct SweepShared {
  alignas(16) float rows[2 * kSweepTokens][kKeys];  // keys, then queries
  float values[kSweepTokens][kSweepColumns], results[kSweepTokens][kSweepColumns];
  float decay[kSweepTokens], beta[kSweepTokens];
};

template <int kKeys, SweepKind kKind>
struct Sweep {
  typedef KeyRow<kKeys> Keys;
  BT_CONST int kRows = kKeys / 4;
  struct Column {
    float v[kRows];
  };

  // Neighbouring lanes take neighbouring 16 bytes of a key.
  static BT_FN int row_of(Place at, int i) { return i / 4 * 16 + at.rank % 4 * 4 + i % 4; }

  static BT_FN float step(Place at, BT_SHARED SweepShared<kKeys>& shared, int token, float scale, BT_LOCAL Column& s) {
    BT_SHARED const float* k = shared.rows[token];
    BT_SHARED const float* q = shared.rows[kSweepTokens + token];
    const float decay = shared.decay[token], value = shared.values[token][at.rank / 4];
    float sums[4] = {};
    BT_UNROLL
    for (int i = 0; i < kRows; ++i) {
      s.v[i] = kKind == kAdjoints ? s.v[i] + q[row_of(at, i)] * (scale * value) : s.v[i] * decay;
      sums[i % 4] += s.v[i] * k[row_of(at, i)];
    }
    const float recalled = reduce_lanes<Sum>(sums[0] + sums[1] + (sums[2] + sums[3]), 4);
    const float result = kKind == kAdjoints ? recalled : value - recalled, update = shared.beta[token] * result;
    float outputs[4] = {};
    BT_UNROLL
    for (int i = 0; i < kRows; ++i) {
      s.v[i] = kKind == kAdjoints ? (s.v[i] - k[row_of(at, i)] * update) * decay : s.v[i] + k[row_of(at, i)] * update;
      if (kKind == kOutputs) outputs[i % 4] += s.v[i] * q[row_of(at, i)];
    }
    if (kKind != kOutputs) return result;
    return scale * reduce_lanes<Sum>(outputs[0] + outputs[1] + (outputs[2] + outputs[3]), 4);
  }

  static BT_FN void run(Place at, i64 block, BT_SHARED SweepShared<kKeys>& shared, BT_CONSTANT DeltaParams& p,
                        BT_LOCAL const SweepBuffers& b) {
    const i64 strip = pop_index(block, ceil_div(p.value_size, kSweepColumns)) * kSweepColumns;
    const i64 head = pop_index(block, p.value_heads), sequence = block, column = strip + at.rank / 4;
    const i64 key_head = fast_div(head * p.heads, p.value_heads);
    const TokenRange tokens = tokens_of_sequence(p, b.offsets, sequence);
    if (!check_tokens(at, p, tokens, sequence, strip + head + at.rank == 0)) return;
    const int height = column < p.value_size ? int(p.key_size) : 0;
    BT_CONSTANT Operand& first_state = *b.of_first_state;
    BT_CONSTANT Operand& last_state = *b.of_last_state;
    Column s;
    BT_UNROLL
    for (int i = 0; i < kRows; ++i) {
      s.v[i] = load_one(b.first_state, first_state.dtype,
                        offset(first_state, sequence, head, row_of(at, i)) + column * first_state.step,
                        first_state.dtype != kAbsent && row_of(at, i) < height);
    }

    // Besides its row, the first warp fetches the values, the second g and the third beta. The last stores the results.
    const bool has_query = at.rank >= 8 * kSweepTokens;
    const int warp = warp_of(at), own_token = lane_of(at) / 4, own_column = at.rank % 4 * kPack;
    BT_CONSTANT Operand& row = has_query ? p.q : p.k;
    BT_CONSTANT Operand& gate = warp == 1 ? p.g : p.beta;
    const i64 length = tokens.end - tokens.begin, stages = ceil_div(length, kSweepTokens);
    const int jump = kKind == kAdjoints ? -kSweepTokens : kSweepTokens;
    i64 next = kKind == kAdjoints ? (stages - 1) * kSweepTokens : 0;
    for (i64 stage = 0; stage <= stages; ++stage, next += jump) {
      const i64 limit = stage < stages ? tokens.end : 0;
      const i64 row_token = tokens.begin + next + at.rank / 8 % kSweepTokens, token = tokens.begin + next + own_token;
      const bool row_exists = stage < stages && row_token < limit, exists = stage < stages && token < limit;
      const typename Keys::Fetched fetched = Keys::fetch_row(
          at, has_query ? b.q : b.k, row, offset(row, tokens.batch, row_token, key_head), row_exists ? p.key_size : 0);
      const RawPack extra = warp == 0
                                ? load_raw(b.values, span(*b.of_values, offset(*b.of_values, tokens.batch, token, head),
                                                          strip + own_column, exists ? p.value_size : 0))
                                : load_raw(warp == 1 ? b.g : b.beta,
                                           element(gate.dtype, offset(gate, tokens.batch, token) + head * gate.step,
                                                   exists && warp < 3 && own_column == 0));

      const i64 first = next - jump;
      const int count = stage > 0 ? int(min<i64>(kSweepTokens, length - first)) : 0;
      if (kKind != kOutputs && stage > 0 &&
          (stage == 1 || (first + (kKind == kAdjoints ? kSweepTokens : 0)) % kDeltaChunk == 0)) {
        const i64 slot = first_slot(p, tokens, sequence) + first / kDeltaChunk;
        BT_GLOBAL float* kept = b.slots + (slot * p.value_heads + head) * p.key_size * p.value_size + column;
        BT_UNROLL
        for (int i = 0; i < kRows; ++i) {
          if (row_of(at, i) < height) kept[row_of(at, i) * p.value_size] = s.v[i];
        }
      }
      for (int turn = 0; turn < count; ++turn) {
        const int current = kKind == kAdjoints ? count - 1 - turn : turn;
        const float result = step(at, shared, current, p.scale.value, s);
        if (at.rank % 4 == 0) shared.results[current][at.rank / 4] = result;
      }
      barrier();

      if (warp == 3 && own_token < count) {
        Pack results;
        BT_UNROLL
        for (int i = 0; i < kPack; ++i) results.v[i] = shared.results[own_token][own_column + i];
        store(b.results,
              span(*b.of_results, offset(*b.of_results, tokens.batch, token - jump, head), strip + own_column,
                   p.value_size),
              results);
      }
      if (stage == stages) break;
      const typename Keys::Share share = Keys::prepare(p, fetched, row.dtype);
      BT_UNROLL
      for (int i = 0; i < Keys::kShare; ++i) shared.rows[at.rank / 8][Keys::column(at, i)] = share.v[i];
      const Pack values = unpack(extra, warp == 0 ? b.of_values->dtype : gate.dtype);
      if (warp == 0) {
        BT_UNROLL
        for (int i = 0; i < kPack; ++i) shared.values[own_token][own_column + i] = values.v[i];
      }
      if (warp == 1 && own_column == 0) shared.decay[own_token] = math::exp(values.v[0]);
      if (warp == 2 && own_column == 0) shared.beta[own_token] = values.v[0];
      barrier();
    }

    const int rows_to_store = kKind != kResiduals && last_state.dtype != kAbsent ? height : 0;
    BT_UNROLL
    for (int i = 0; i < kRows; ++i) {
      store_one(b.last_state, kKind == kOutputs ? kF32 : last_state.dtype,
                offset(last_state, sequence, head, row_of(at, i)) + column * last_state.step, s.v[i],
                row_of(at, i) < rows_to_store);
    }
  }
};

template <int kKeys>
struct DeltaRule {
  typedef DeltaParams Params;
  typedef SweepShared<kKeys> Shared;
  BT_CONST int kThreads = kSweepThreads;

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* q,
                        BT_GLOBAL const void* k, BT_GLOBAL const void* v, BT_GLOBAL const void* g,
                        BT_GLOBAL const void* beta, BT_GLOBAL const void* initial, BT_GLOBAL const void* offsets,
                        BT_GLOBAL void* o, BT_GLOBAL void* state) {
    const SweepBuffers buffers = {q, k,     v,       g,    beta,       initial, offsets,
                                  o, state, nullptr, &p.v, &p.initial, &p.o,    &p.state};
    Sweep<kKeys, kOutputs>::run(at, at.block, shared, p, buffers);
  }
};

BT_KERNEL(DeltaRule<64>)
BT_KERNEL(DeltaRule<128>)
BT_KERNEL(DeltaRule<256>)

}  // namespace gpu
}  // namespace bt
