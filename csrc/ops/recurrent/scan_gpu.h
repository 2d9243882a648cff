// A channel's state lies in the registers of a few lanes, eight numbers each. A block takes as many channels as it has
// lanes for, and goes through their sequence in chunks, which it first stages in shared memory.
#pragma once
#include "gpu/collectives.h"
#include "gpu/memory.h"
#include "ops/recurrent/scan.h"

namespace bt {
namespace gpu {

BT_CONST int kScanThreads = 128, kScanMostChannels = kScanThreads / 2, kScanMostSize = kWarp * kPack;
BT_CONST int kScanChunk = 8, kScanBackwardChunk = 4;

BT_FN int scan_lanes(i64 size) { return max(lanes_for(ceil_div(size, kPack)), 2); }
BT_FN int scan_channels(i64 size) { return kScanThreads / scan_lanes(size); }

template <int kTokens>
struct ScanTokens {
  float b[kTokens][kScanMostSize], c[kTokens][kScanMostSize], decays[kTokens][kScanMostSize];
  float x[kTokens][kScanMostChannels], dt[kTokens][kScanMostChannels], y[kTokens][kScanMostChannels];
  int starts_anew[kTokens];
};

// A thread's place. It has numbers lane, lane + lanes and so on of its channel's state.
struct ScanThread {
  ScanStrip s;
  int lanes, lane, channels, own;  // `own` is its channel among the block's
  bool exists;                     // that channel may lie past the head's
  Pack rates;
  float skip;
};

BT_FN float load_if(BT_GLOBAL const void* data, DType dtype, i64 at, bool exists) {
  return load(data, Span{at, 1, exists ? 1 : 0, dtype, 0}).v[0];
}

// The thread's numbers of a row of `size`, which starts at element `row`.
BT_FN Span own_numbers(ScanThread t, i64 row, i64 step, i64 size, DType dtype) {
  return {row + t.lane * step, t.lanes * step,
          t.exists && dtype != kAbsent ? (size - t.lane + t.lanes - 1) / t.lanes : 0, dtype, 0};
}

BT_FN Span own_state(BT_CONSTANT ScanParams& p, ScanThread t, BT_CONSTANT Operand& state) {
  return own_numbers(t, offset(state, t.s.sequence, t.s.head, t.s.channel + t.own), state.step, p.size, state.dtype);
}

BT_FN bool has_sound_offsets(Place at, BT_CONSTANT ScanParams& p, ScanStrip s) {
  if ((s.sequence > 0 || s.begin == 0) && s.begin >= 0 && s.begin <= s.end && s.end <= p.length) return true;
  if (at.rank == 0)
    report(at, "brotensor::gated_delta_rule: cu_seqlens must rise from 0 to at most the length, got ", s.end);
  return false;
}

template <ScanKind kKind>
struct ScanSteps {
  static BT_FN ScanThread thread_of(Place at, BT_CONSTANT ScanParams& p, ScanInputs in, ScanStrip s) {
    const int lanes = scan_lanes(p.size), own = at.rank / lanes;
    ScanThread t = {s,           lanes, at.rank % lanes, kScanThreads / lanes, own, s.channel + own < p.channels,
                    splat(0.0f), 0.0f};
    const i64 rates = offset(p.rates, s.head, s.channel + own);
    if (kKind == kPerState) t.rates = load(in.rates, own_numbers(t, rates, p.rates.step, p.size, p.rates.dtype));
    if (kKind == kPerHead) t.rates = splat(load_if(in.rates, p.rates.dtype, rates, t.exists));
    t.skip = load_if(in.skip, p.skip.dtype, offset(p.skip, s.head) + (s.channel + own) * p.skip.step,
                     t.exists && p.skip.dtype != kAbsent);
    return t;
  }

  static BT_FN Span of_channels(BT_CONSTANT ScanParams& p, ScanStrip s, BT_CONSTANT Operand& t, i64 token, int first,
                                int count) {
    return span(t, offset(t, s.batch, token, s.head), s.channel + first,
                token < s.end ? min(s.channel + count, i64(p.channels)) : 0);
  }

  static BT_FN void put(BT_SHARED float* to, Pack pack) {
    BT_UNROLL
    for (int i = 0; i < kPack; ++i) to[i] = pack.v[i];
  }

  // `grad` is the backward's. The shared memory must be free, and is ready on return.
  template <int kTokens>
  static BT_FN void stage(Place at, BT_SHARED ScanTokens<kTokens>& to, BT_CONSTANT ScanParams& p, ScanInputs in,
                          ScanThread t, i64 first, BT_GLOBAL const void* grad, bool has_grad) {
    BT_ROLLED
    for (int i = at.rank; i < kTokens * t.lanes; i += kScanThreads) {
      const int row = i / t.lanes, n = i % t.lanes * kPack;
      const i64 token = first + row, size = token < t.s.end ? p.size : 0;
      const Pack b = load(in.b, span(p.b, offset(p.b, t.s.batch, token, t.s.group), n, size));
      const Pack c = load(in.c, span(p.c, offset(p.c, t.s.batch, token, t.s.group), n, size));
      put(&to.b[row][n], b);
      put(&to.c[row][n], c);
      if (kKind != kDelta) continue;
      const Pack rates = load(in.rates, span(p.rates, offset(p.rates, t.s.batch, token, t.s.head), n, size));
      BT_UNROLL
      for (int j = 0; j < kPack; ++j) to.decays[row][n + j] = math::exp(rates.v[j]);
    }
    // The last threads take these, as the first have the rows above.
    const int packs = ceil_div(t.channels, kPack), i = kScanThreads - 1 - at.rank, row = i / packs,
              column = i % packs * kPack;
    if (row < kTokens) {
      put(&to.x[row][column], load(in.x, of_channels(p, t.s, p.x, first + row, column, t.channels)));
      put(&to.dt[row][column], load(in.dt, of_channels(p, t.s, p.dt, first + row, column, t.channels)));
      if (has_grad) put(&to.y[row][column], load(grad, of_channels(p, t.s, p.y, first + row, column, t.channels)));
      if (column == 0) to.starts_anew[row] = first + row < t.s.end && starts_anew(p, in, t.s.batch, first + row);
    }
    barrier();
  }

  // What a token does to a state. `before` has been emptied if a sequence starts there.
  struct Step {
    Pack before, decay, after;
    float r, u;
  };

  template <int kTokens>
  static BT_FN Step step(BT_SHARED ScanTokens<kTokens>& tokens, ScanThread t, int row, Pack state) {
    Step s;
    s.before = state;
    if (tokens.starts_anew[row]) s.before = splat(0.0f);
    const float dt = tokens.dt[row][t.own], head_decay = kKind == kPerHead ? math::exp(dt * t.rates.v[0]) : 0.0f;
    float read = 0.0f;
    BT_UNROLL
    for (int i = 0; i < kPack; ++i) {
      const int n = t.lane + i * t.lanes;
      s.decay.v[i] = kKind == kPerHead ? head_decay
                     : kKind == kDelta ? tokens.decays[row][n]
                                       : math::exp(dt * t.rates.v[i]);
      s.after.v[i] = s.decay.v[i] * s.before.v[i];
      if (kKind == kDelta) read += tokens.b[row][n] * s.after.v[i];
    }
    s.r = tokens.x[row][t.own] - (kKind == kDelta ? reduce_lanes<Sum>(read, t.lanes) : 0.0f);
    s.u = dt * s.r;
    BT_UNROLL
    for (int i = 0; i < kPack; ++i) s.after.v[i] += tokens.b[row][t.lane + i * t.lanes] * s.u;
    return s;
  }
};

BT_FN i64 scan_blocks(BT_CONSTANT ScanParams& p) {
  return p.sequences * p.heads * ceil_div(p.channels, scan_channels(p.size));
}

template <ScanKind kKind>
struct ScanForward {
  typedef ScanParams Params;
  typedef ScanTokens<kScanChunk> Shared;
  typedef ScanSteps<kKind> Steps;
  BT_CONST int kThreads = kScanThreads;

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_SCAN_INPUTS, BT_GLOBAL void* y,
                        BT_GLOBAL void* final_state) {
    const ScanInputs in = BT_GATHER_SCAN_INPUTS;
    i64 sequence = at.block;
    const i64 channel = pop_index(sequence, ceil_div(p.channels, scan_channels(p.size))) * scan_channels(p.size);
    const i64 head = pop_index(sequence, p.heads);
    const ScanThread t = Steps::thread_of(at, p, in, strip_of(p, in, sequence, head, channel));
    if (!has_sound_offsets(at, p, t.s)) return;

    Pack state = load(initial, own_state(p, t, p.initial));
    for (i64 first = t.s.begin; first < t.s.end; first += kScanChunk) {
      Steps::stage(at, shared, p, in, t, first, x, false);
      const int count = int(min(t.s.end - first, i64(kScanChunk)));
      for (int row = 0; row < count; ++row) {
        state = Steps::step(shared, t, row, state).after;
        float sum = 0.0f;
        BT_UNROLL
        for (int i = 0; i < kPack; ++i) sum += shared.c[row][t.lane + i * t.lanes] * state.v[i];
        sum = reduce_lanes<Sum>(sum, t.lanes) * p.scale.value;
        if (t.lane == 0) shared.y[row][t.own] = p.skip.dtype == kAbsent ? sum : sum + t.skip * shared.x[row][t.own];
      }
      barrier();
      const int packs = ceil_div(t.channels, kPack), row = at.rank / packs, column = at.rank % packs * kPack;
      if (row < count) {
        Pack out;
        BT_UNROLL
        for (int i = 0; i < kPack; ++i) out.v[i] = column + i < t.channels ? shared.y[row][column + i] : 0.0f;
        store(y, Steps::of_channels(p, t.s, p.y, first + row, column, t.channels), out);
      }
    }
    store(final_state, own_state(p, t, p.state), state);
  }
};

// How many chunks the backward keeps a state for, for each block of channels. A packed sequence has one to spare.
BT_FN i64 scan_checkpoint_chunks(BT_CONSTANT ScanParams& p) {
  const i64 chunks = ceil_div(p.length, kScanBackwardChunk);
  return p.offsets.dtype == kAbsent ? p.sequences * chunks : chunks + p.sequences;
}

template <ScanKind kKind>
struct ScanBackward {
  typedef ScanBackwardParams Params;
  typedef ScanSteps<kKind> Steps;
  BT_CONST int kThreads = kScanThreads, kWarps = kThreads / kWarp, kTokens = kScanBackwardChunk,
               kParts = partial_count(kKind);
  struct Shared {
    ScanTokens<kTokens> tokens;
    float sums[kWarps][kParts][kScanMostSize];
  };

  // Sums over the channels of a warp, for add_partials().
  static BT_FN void share(Place at, BT_SHARED Shared& shared, ScanThread t, int part, int i, float value) {
    BT_UNROLL
    for (int mask = kWarp / 2; mask > 1; mask /= 2) {
      if (mask >= t.lanes) value += shuffle_xor(value, mask);
    }
    if (lane_of(at) < t.lanes) shared.sums[warp_of(at)][part][t.lane + i * t.lanes] = value;
  }

  static BT_FN void add_partials(Place at, BT_SHARED Shared& shared, int size, BT_GLOBAL float* to) {
    barrier();
    for (int i = at.rank; i < kParts * size; i += kThreads) {
      float sum = to[i];
      BT_UNROLL
      for (int warp = 0; warp < kWarps; ++warp) sum += shared.sums[warp][i / size][i % size];
      to[i] = sum;
    }
    barrier();
  }

  struct Adjoints {
    Pack state, rates;
    float x, dt;  // of the latest token
  };

  static BT_FN void step_back(Place at, BT_SHARED Shared& shared, BT_CONSTANT ScanParams& p, ScanThread t, int row,
                              Pack before, BT_LOCAL Adjoints& g) {
    const typename Steps::Step s = Steps::step(shared.tokens, t, row, before);
    const float dt = shared.tokens.dt[row][t.own], grad_y = shared.tokens.y[row][t.own],
                grad_sum = grad_y * p.scale.value;
    float grad_u = 0.0f, of_exponent = 0.0f;
    BT_UNROLL
    for (int i = 0; i < kPack; ++i) {
      const int n = t.lane + i * t.lanes;
      g.state.v[i] += grad_sum * shared.tokens.c[row][n];
      grad_u += g.state.v[i] * shared.tokens.b[row][n];
      share(at, shared, t, 1, i, grad_sum * s.after.v[i]);
    }
    grad_u = reduce_lanes<Sum>(grad_u, t.lanes);
    const float grad_r = grad_u * dt;
    BT_UNROLL
    for (int i = 0; i < kPack; ++i) {
      float of_b = g.state.v[i] * s.u;
      if (kKind == kDelta) {
        of_b -= grad_r * s.decay.v[i] * s.before.v[i];
        g.state.v[i] -= grad_r * shared.tokens.b[row][t.lane + i * t.lanes];
      }
      share(at, shared, t, 0, i, of_b);
      g.state.v[i] *= s.decay.v[i];
      const float of_log = g.state.v[i] * s.before.v[i];
      if (kKind == kDelta) share(at, shared, t, kParts - 1, i, of_log);
      of_exponent += of_log * t.rates.v[i];
      g.rates.v[i] += of_log * dt;
    }
    if (shared.tokens.starts_anew[row]) g.state = splat(0.0f);
    g.x = p.skip.dtype == kAbsent ? grad_r : grad_r + t.skip * grad_y;
    g.dt = grad_u * s.r + (kKind == kDelta ? 0.0f : reduce_lanes<Sum>(of_exponent, t.lanes));
  }

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& all, BT_SCAN_INPUTS,
                        BT_GLOBAL const void* grad, BT_GLOBAL const void* grad_state, BT_GLOBAL float* grad_x,
                        BT_GLOBAL float* grad_dt, BT_GLOBAL float* grad_rates, BT_GLOBAL float* grad_initial,
                        BT_GLOBAL float* partials, BT_GLOBAL float* checkpoints) {
    BT_CONSTANT ScanParams& p = all.in;
    const ScanInputs in = BT_GATHER_SCAN_INPUTS;
    i64 sequence = at.block;
    const i64 block = pop_index(sequence, all.blocks), head = pop_index(sequence, p.heads);
    ScanStrip strip = strip_of(p, in, sequence, head, block * all.block);
    if (!has_sound_offsets(at, p, strip)) return;
    const i64 chunks = ceil_div(strip.end - strip.begin, kTokens);
    const i64 slot = p.offsets.dtype == kAbsent ? sequence * chunks : strip.begin / kTokens + sequence;
    const i64 kept = ((head * all.blocks + block) * scan_checkpoint_chunks(p) + slot) * kThreads + at.rank;

    for (const i64 end = min(strip.channel + all.block, i64(p.channels)); strip.channel < end;
         strip.channel += scan_channels(p.size)) {
      const ScanThread t = Steps::thread_of(at, p, in, strip);
      Pack states[kTokens];  // before each token of a chunk
      states[0] = load(initial, own_state(p, t, p.initial));
      for (i64 chunk = 0; chunk < chunks; ++chunk) {
        store(checkpoints, Span{(kept + chunk * kThreads) * kPack, 1, kPack, kF32, 1}, states[0]);
        if (chunk + 1 == chunks) break;
        Steps::stage(at, shared.tokens, p, in, t, strip.begin + chunk * kTokens, grad, false);
        BT_ROLLED
        for (int row = 0; row < kTokens; ++row) states[0] = Steps::step(shared.tokens, t, row, states[0]).after;
        barrier();
      }

      Adjoints g = {load(grad_state, own_state(p, t, p.state)), splat(0.0f), 0.0f, 0.0f};
      for (i64 chunk = chunks - 1; chunk >= 0; --chunk) {
        const i64 first = strip.begin + chunk * kTokens;
        states[0] = load(checkpoints, Span{(kept + chunk * kThreads) * kPack, 1, kPack, kF32, 1});
        Steps::stage(at, shared.tokens, p, in, t, first, grad, true);
        BT_UNROLL
        for (int row = 1; row < kTokens; ++row)
          states[row] = Steps::step(shared.tokens, t, row - 1, states[row - 1]).after;
        BT_UNROLL
        for (int row = kTokens - 1; row >= 0; --row) {
          if (first + row >= strip.end) continue;
          step_back(at, shared, p, t, row, states[row], g);
          const i64 element =
              ((strip.batch * p.length + first + row) * p.heads + head) * p.channels + strip.channel + t.own;
          if (t.exists && t.lane == 0) {
            grad_x[element] = g.x;
            grad_dt[element] = g.dt;
          }
          add_partials(at, shared, int(p.size), partials + partials_at(all, strip, first + row));
        }
      }

      const i64 channel = (sequence * p.heads + head) * p.channels + strip.channel + t.own;
      store(grad_initial, own_numbers(t, channel * p.size, 1, p.size, p.initial.dtype == kAbsent ? kAbsent : kF32),
            g.state);
      if (kKind == kPerState) store(grad_rates, own_numbers(t, channel * p.size, 1, p.size, kF32), g.rates);
      if (kKind == kPerHead) {
        float sum = 0.0f;
        BT_UNROLL
        for (int i = 0; i < kPack; ++i) sum += g.rates.v[i];
        sum = reduce_lanes<Sum>(sum, t.lanes);
        if (t.exists && t.lane == 0) grad_rates[channel] = sum;
      }
    }
  }
};

BT_KERNEL(ScanForward<kPerHead>)
BT_KERNEL(ScanForward<kPerState>)
BT_KERNEL(ScanForward<kDelta>)
BT_KERNEL(ScanBackward<kPerHead>)
BT_KERNEL(ScanBackward<kPerState>)
BT_KERNEL(ScanBackward<kDelta>)

}  // namespace gpu
}  // namespace bt
