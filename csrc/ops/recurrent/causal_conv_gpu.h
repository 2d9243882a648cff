// The causal convolution, with packs along whichever dimension is dense. Samples are read from global memory once, and
// found in registers or in cache for the other taps.
#pragma once
#include "gpu/element.h"
#include "gpu/rows.h"
#include "ops/recurrent/causal_conv.h"

namespace bt {
namespace gpu {

// A thread's first element. The last blocks have threads that lie past the channels or the tokens.
struct Position {
  i64 b, chunk, c, t;
};

// A tensor [batch, channels, length] whose first sample is at time `begin`. Outside it, it is zero and takes no writes.
struct Signal {
  BT_CONSTANT Operand* t;
  i64 begin, length;
};

// A pack is eight channels, a thread has four tokens of it, and a block 32 tokens of a strip.
struct AlongChannels {
  BT_CONST int kRun = 4, kChunkLength = kRun * kStripWarps, kTimeStep = 0;

  static BT_FN i64 blocks(BT_CONSTANT ConvParams& p, i64 chunks) {
    return p.batch * chunks * ceil_div(p.channels, kStrip);
  }

  static BT_FN Position locate(Place at, BT_CONSTANT ConvParams& p, i64 chunks) {
    i64 flat = at.block;
    const i64 strip = pop_index(flat, ceil_div(p.channels, kStrip)), chunk = pop_index(flat, chunks);
    return {flat, chunk, strip * kStrip + lane_of(at) * kPack, chunk * kChunkLength + warp_of(at) * kRun};
  }

  static BT_FN Span span_at(BT_CONSTANT ConvParams& p, Signal s, Position own, i64 t) {
    const bool exists = t >= s.begin && t < s.begin + s.length;
    return {offset(*s.t, own.b, own.c) + (t - s.begin) * s.t->step, s.t->stride[1], exists ? p.channels - own.c : 0,
            s.t->dtype, s.t->vectorizable};
  }

  static BT_FN Pack read(BT_CONSTANT ConvParams& p, BT_GLOBAL const void* data, Signal s, Position own, i64 t) {
    return load(data, span_at(p, s, own, t));
  }

  static BT_FN void write(BT_CONSTANT ConvParams& p, BT_GLOBAL void* data, Signal s, Position own, i64 t, Pack v) {
    store(data, span_at(p, s, own, t), v);
  }

  // For each channel c, the element at first + c step.
  static BT_FN Pack per_channel(BT_CONSTANT ConvParams& p, BT_GLOBAL const void* data, DType dtype, i64 first, i64 step,
                                Position own) {
    const Span from = {first + own.c * step, step, p.channels - own.c, dtype, 0};
    return load(data, from);
  }

  static BT_FN void write_total(Place at, BT_SHARED StripShared& shared, BT_CONSTANT ConvParams& p,
                                BT_GLOBAL float* partials, i64 first, i64 step, Position own, Pack sums) {
    sums = sum_strip(at, shared, sums);
    const Span to = {first + own.c * step, step, warp_of(at) == 0 ? p.channels - own.c : 0, kF32, 0};
    store(partials, to, sums);
  }
};

// Moves each element one place up, or down, and returns the one that falls off.
template <bool kUp>
BT_FN float shift(BT_LOCAL Pack& pack, float incoming) {
  const float outgoing = pack.v[kUp ? kPack - 1 : 0];
  BT_UNROLL
  for (int i = 0; i < kPack - 1; ++i) pack.v[kUp ? kPack - 1 - i : i] = pack.v[kUp ? kPack - 2 - i : i + 1];
  pack.v[kUp ? 0 : kPack - 1] = incoming;
  return outgoing;
}

// A pack is eight tokens, and a warp has 256 of one channel.
struct AlongTime {
  BT_CONST int kRun = 1, kChunkLength = kStrip, kTimeStep = 1;

  static BT_FN i64 blocks(BT_CONSTANT ConvParams& p, i64 chunks) {
    return ceil_div(p.batch * p.channels * chunks, kStripWarps);
  }

  static BT_FN Position locate(Place at, BT_CONSTANT ConvParams& p, i64 chunks) {
    i64 flat = at.block * kStripWarps + warp_of(at);
    const i64 chunk = pop_index(flat, chunks), c = pop_index(flat, p.channels);
    return {flat, chunk, c, chunk * kChunkLength + lane_of(at) * kPack};
  }

  static BT_FN Pack read(BT_CONSTANT ConvParams&, BT_GLOBAL const void* data, Signal s, Position own, i64 t) {
    const i64 early = s.begin - t;
    Pack v = load(data, span(*s.t, offset(*s.t, own.b, own.c), max<i64>(-early, 0), early < kPack ? s.length : 0));
    for (i64 i = 0; i < early && early < kPack; ++i) shift<true>(v, 0.0f);
    return v;
  }

  static BT_FN void write(BT_CONSTANT ConvParams&, BT_GLOBAL void* data, Signal s, Position own, i64 t, Pack v) {
    const i64 early = max<i64>(s.begin - t, 0);
    if (early >= kPack) return;
    for (i64 i = 0; i < early; ++i) shift<false>(v, 0.0f);
    store(data, span(*s.t, offset(*s.t, own.b, own.c), t + early - s.begin, min(s.length, t + kPack - s.begin)), v);
  }

  static BT_FN Pack per_channel(BT_CONSTANT ConvParams&, BT_GLOBAL const void* data, DType dtype, i64 first, i64 step,
                                Position own) {
    return splat(load_one(data, dtype, first + own.c * step));
  }

  static BT_FN void write_total(Place at, BT_SHARED StripShared&, BT_CONSTANT ConvParams&, BT_GLOBAL float* partials,
                                i64 first, i64 step, Position own, Pack sums) {
    float total = 0.0f;
    BT_UNROLL
    for (int i = 0; i < kPack; ++i) total += sums.v[i];
    total = reduce_lanes<Sum>(total, kWarp);
    if (lane_of(at) == 0) partials[first + own.c * step] = total;
  }
};

// What a thread reads: a tensor at times 0 and up, and maybe a state before it.
struct Source {
  BT_GLOBAL const void *data, *before;
  BT_CONSTANT Operand* t;
};

// Walks a thread's packs through the taps: back in time from the newest, or with kAhead forward.
template <typename Layout, bool kAhead>
struct Window {
  BT_CONST int kRun = Layout::kRun;
  Pack packs[kRun], reserve;

  static BT_FN Pack read(BT_CONSTANT ConvParams& p, Source from, Position own, i64 t) {
    const Signal now = {from.t, 0, p.length}, before = {&p.initial, -p.history, p.history};
    Pack v = Layout::read(p, from.data, now, own, t);
    if (kAhead || t >= 0 || p.initial.dtype == kAbsent) return v;
    const Pack older = Layout::read(p, from.before, before, own, t);
    BT_UNROLL
    for (int i = 0; i < kPack; ++i) v.v[i] += older.v[i];
    return v;
  }

  // To the tap at this distance, from the one before. Without dilation nothing is read twice, or out of alignment.
  static BT_FN void move(BT_LOCAL Window& w, BT_CONSTANT ConvParams& p, Source from, Position own, i64 lag) {
    const i64 t = kAhead ? own.t + lag : own.t - lag;
    if (lag == 0 || p.dilation > 1) {
      BT_UNROLL
      for (int r = 0; r < kRun; ++r) w.packs[r] = read(p, from, own, t + r);
    } else if (Layout::kTimeStep) {
      if (lag % kPack == 1) w.reserve = read(p, from, own, kAhead ? t + kPack - 1 : t - kPack + 1);
      shift<!kAhead>(w.packs[0], shift<!kAhead>(w.reserve, 0.0f));
    } else {
      BT_UNROLL
      for (int r = 0; r < kRun - 1; ++r) w.packs[kAhead ? r : kRun - 1 - r] = w.packs[kAhead ? r + 1 : kRun - 2 - r];
      w.packs[kAhead ? kRun - 1 : 0] = read(p, from, own, kAhead ? t + kRun - 1 : t);
    }
  }
};

// Bit i says whether the sample at `from` reaches the token at `to`, for element i of their packs.
template <typename Layout>
BT_FN u32 reach_bits(BT_CONSTANT ConvParams& p, BT_GLOBAL const void* ids, i64 b, i64 from, i64 to,
                     int to_step = Layout::kTimeStep) {
  if (p.ids.dtype == kAbsent) return 0xffu;
  if (!Layout::kTimeStep) return reaches(p, ids, b, min(from, to), to) ? 0xffu : 0u;
  u32 bits = 0;
  for (int i = 0; i < kPack; ++i)
    bits |= u32(reaches(p, ids, b, min(from + i, to + i * to_step), to + i * to_step)) << i;
  return bits;
}

// With a gradient, y is that times the activation's derivative, which is the first half of the backward.
struct ConvFilterParams {
  ConvParams base;
  Operand grad;
};

template <typename Layout>
struct CausalConv {
  typedef ConvFilterParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = kRowThreads, kRun = Layout::kRun;

  static BT_FN void run(Place at, BT_SHARED Shared&, BT_CONSTANT Params& params, BT_GLOBAL const void* x,
                        BT_GLOBAL const void* weight, BT_GLOBAL const void* bias, BT_GLOBAL const void* initial,
                        BT_GLOBAL const void* ids, BT_GLOBAL const void* grad, BT_GLOBAL void* y) {
    BT_CONSTANT ConvParams& p = params.base;
    const Position own = Layout::locate(at, p, ceil_div(p.length, Layout::kChunkLength));
    if (own.b >= p.batch || own.c >= p.channels || own.t >= p.length) return;
    const Source source = {x, initial, &p.x};
    Pack sums[kRun];
    sums[0] = p.bias.dtype == kAbsent ? splat(0.0f) : Layout::per_channel(p, bias, p.bias.dtype, 0, p.bias.step, own);
    BT_UNROLL
    for (int r = 1; r < kRun; ++r) sums[r] = sums[0];

    Window<Layout, false> window = {};
    for (i64 j = p.taps - 1, lag = 0; j >= 0; --j, lag += p.dilation) {
      Window<Layout, false>::move(window, p, source, own, lag);
      const Pack w = Layout::per_channel(p, weight, p.weight.dtype, j * p.weight.step, p.weight.stride[0], own);
      BT_UNROLL
      for (int r = 0; r < kRun; ++r) {
        const u32 kept = reach_bits<Layout>(p, ids, own.b, own.t + r - lag, own.t + r);
        BT_UNROLL
        for (int i = 0; i < kPack; ++i) sums[r].v[i] += kept >> i & 1u ? w.v[i] * window.packs[r].v[i] : 0.0f;
      }
    }

    const Signal grad_pre = {&params.grad, 0, p.length}, result = {&p.y, 0, p.length};
    for (int r = 0; r < kRun; ++r) {
      Pack v = sums[0];
      BT_UNROLL
      for (int later = 1; later < kRun; ++later) sums[later - 1] = sums[later];
      if (params.grad.dtype == kAbsent) {
        BT_UNROLL
        for (int i = 0; i < kPack; ++i) v.v[i] = math::activate(p.activation, v.v[i]);
      } else {
        const Pack grad_values = Layout::read(p, grad, grad_pre, own, own.t + r);
        BT_UNROLL
        for (int i = 0; i < kPack; ++i)
          v.v[i] = grad_values.v[i] * math::activation_derivative(p.activation, 1, v.v[i]);
      }
      const u32 kept = reach_bits<Layout>(p, ids, own.b, own.t + r, own.t + r);
      BT_UNROLL
      for (int i = 0; i < kPack; ++i) v.v[i] = kept >> i & 1u ? v.v[i] : 0.0f;
      Layout::write(p, y, result, own, own.t + r, v);
    }
  }
};

// A thread loads some samples, and the gradients of the tokens that those reach. That gives the samples' gradients, and
// a share of the weight's.
template <typename Layout>
struct CausalConvBackward {
  typedef ConvBackwardParams Params;
  typedef StripShared Shared;
  BT_CONST int kThreads = kRowThreads, kRun = Layout::kRun;

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& out, BT_GLOBAL const void* x,
                        BT_GLOBAL const void* weight, BT_GLOBAL const void* initial, BT_GLOBAL const void* ids,
                        BT_GLOBAL const void* grad, BT_GLOBAL const void* grad_last, BT_GLOBAL void* grad_x,
                        BT_GLOBAL void* grad_initial, BT_GLOBAL float* partials) {
    BT_CONSTANT ConvParams& p = out.base;
    Position own = Layout::locate(at, p, out.chunks);
    if (own.b >= p.batch) return;
    own.t += out.first;
    const Source signal = {x, initial, &p.x}, grad_pre = {grad, nullptr, &p.y};
    const Signal newest = {&p.last, p.length - p.history, p.last.dtype == kAbsent ? 0 : p.history};
    const i64 row = offset(out.partials, own.b * out.chunks + own.chunk);
    Pack samples[kRun], sums[kRun];
    BT_UNROLL
    for (int r = 0; r < kRun; ++r) {
      samples[r] = Window<Layout, false>::read(p, signal, own, own.t + r);
      sums[r] = Layout::read(p, grad_last, newest, own, own.t + r);
      const u32 kept =
          own.t + r + kPack > newest.begin ? reach_bits<Layout>(p, ids, own.b, own.t + r, p.length - 1, 0) : 0u;
      BT_UNROLL
      for (int i = 0; i < kPack; ++i) sums[r].v[i] = kept >> i & 1u ? sums[r].v[i] : 0.0f;
    }

    Window<Layout, true> window = {};
    for (i64 j = p.taps - 1, lag = 0; j >= 0; --j, lag += p.dilation) {
      Window<Layout, true>::move(window, p, grad_pre, own, lag);
      const Pack w = Layout::per_channel(p, weight, p.weight.dtype, j * p.weight.step, p.weight.stride[0], own);
      Pack for_weight = splat(0.0f), for_bias = for_weight;
      BT_UNROLL
      for (int r = 0; r < kRun; ++r) {
        const u32 kept = reach_bits<Layout>(p, ids, own.b, own.t + r, own.t + r + lag);
        BT_UNROLL
        for (int i = 0; i < kPack; ++i) {
          const i64 token = own.t + r + lag + i * Layout::kTimeStep;
          if (!(kept >> i & 1u) || token < 0 || token >= p.length) continue;
          sums[r].v[i] += w.v[i] * window.packs[r].v[i];
          for_weight.v[i] += samples[r].v[i] * window.packs[r].v[i];
          for_bias.v[i] += window.packs[r].v[i];
        }
      }
      if (out.partials.dtype == kAbsent) continue;
      Layout::write_total(at, shared, p, partials, row + j, p.taps, own, for_weight);
      if (lag == 0) Layout::write_total(at, shared, p, partials, row + p.channels * p.taps, 1, own, for_bias);
    }

    const Signal now = {&out.grad_x, 0, p.length}, before = {&out.grad_initial, -p.history, p.history};
    BT_UNROLL
    for (int r = 0; r < kRun; ++r) {
      const bool early = own.t + r < 0;
      Layout::write(p, early ? grad_initial : grad_x, early ? before : now, own, own.t + r, sums[r]);
    }
  }
};

// A thread per channel writes the last state. It also computes y, if that is present: for a few tokens, as in decoding,
// this is the only launch.
BT_CONST int kConvStepMostTokens = 4;

struct CausalConvStep {
  typedef ConvParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = 128;

  // A state that moves in place must do so in order. Any other is shared out.
  static BT_FN i64 pieces(BT_CONSTANT Params& p) { return p.in_place ? 1 : max<i64>(1, p.history / 4); }
  static BT_FN i64 blocks(BT_CONSTANT Params& p) { return ceil_div(p.batch * p.channels * pieces(p), kThreads); }

  static BT_FN float sample(BT_CONSTANT Params& p, BT_GLOBAL const void* x, BT_GLOBAL const void* initial, i64 b, i64 c,
                            i64 t) {
    if (t >= 0) return load_one(x, p.x.dtype, offset(p.x, b, c) + t * p.x.step);
    return load_one(initial, p.initial.dtype, offset(p.initial, b, c) + (t + p.history) * p.initial.step,
                    p.initial.dtype != kAbsent);
  }

  static BT_FN void run(Place at, BT_SHARED Shared&, BT_CONSTANT Params& p, BT_GLOBAL const void* x,
                        BT_GLOBAL const void* weight, BT_GLOBAL const void* bias, BT_GLOBAL const void* initial,
                        BT_GLOBAL const void* ids, BT_GLOBAL void* y, BT_GLOBAL void* last) {
    i64 b = at.block * kThreads + at.rank;
    const i64 jump = pieces(p), piece = pop_index(b, jump), c = pop_index(b, p.channels);
    if (b >= p.batch) return;
    for (i64 t = piece; t < p.length && p.y.dtype != kAbsent; t += jump) {
      float sum = load_one(bias, p.bias.dtype, c * p.bias.step, p.bias.dtype != kAbsent);
      for (i64 j = p.taps - 1, from = t; j >= 0; --j, from -= p.dilation) {
        const float w = load_one(weight, p.weight.dtype, offset(p.weight, c) + j * p.weight.step);
        sum += reaches(p, ids, b, from, t) ? w * sample(p, x, initial, b, c, from) : 0.0f;
      }
      store_one(y, p.y.dtype, offset(p.y, b, c) + t * p.y.step,
                reaches(p, ids, b, t, t) ? math::activate(p.activation, sum) : 0.0f);
    }
    for (i64 i = piece; i < p.history; i += jump) {
      const i64 from = p.length - p.history + i;
      store_one(last, p.last.dtype, offset(p.last, b, c) + i * p.last.step,
                reaches(p, ids, b, from, p.length - 1) ? sample(p, x, initial, b, c, from) : 0.0f);
    }
  }
};

BT_KERNEL(CausalConv<AlongChannels>)
BT_KERNEL(CausalConv<AlongTime>)
BT_KERNEL(CausalConvBackward<AlongChannels>)
BT_KERNEL(CausalConvBackward<AlongTime>)
BT_KERNEL(CausalConvStep)

}  // namespace gpu
}  // namespace bt
