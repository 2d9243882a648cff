#include "ops/recurrent/causal_conv_cpu.h"

#include "cpu/gemm.h"

namespace bt::cpu::BT_ISA {
namespace {

using namespace conv;

template <typename A, bool kAlongTime>
void forward(const Inputs& in, void* y, void* last) {
  using Tile = conv::Tile<A, kAlongTime>;
  const ConvParams& p = in.p;
  const Signal source = {in.x, p.x, 0, p.length}, result = {y, p.y, 0, p.length};
  // A state that is written in place belongs to the one task that reads it.
  const i64 chunk = p.in_place ? p.length + 1 : chunk_tokens(p), chunks = max<i64>(1, ceil_div(p.length, chunk));
  const i64 strips = ceil_div(p.channels, Tile::kChannels), reach = reach_of(p),
            longest = min(tile_length(p), p.length);
  const i64 cost = min(Tile::kChannels, p.channels) * (min(chunk, p.length) + p.history) * 2;

  parallel_for(p.batch * chunks * strips, cost, [&](i64 first_task, i64 last_task) {
    Tile tile(in, longest);
    const typename Tile::Buffer window(tile, max(longest + reach, p.history));
    const Scratch<A> sums(round_up(max(longest, Tile::kChannels), kLanes<A>));
    for (i64 task = first_task; task < last_task; ++task) {
      const i64 b = task / strips / chunks, start = task / strips % chunks * chunk, stop = min(start + chunk, p.length);
      tile.move_to(b, task % strips * Tile::kChannels);
      for (i64 begin = start; begin < stop; begin += longest) {
        const i64 end = min(begin + longest, stop);
        const auto x = tile.samples(begin - reach, end, window), out = tile.direct(result, begin, end);
        // Converted samples are read a tile at a time, and the others as they are needed.
        const i64 lead = x.data == window.from(0).data ? (kAlongTime ? Tile::kChannels : longest) : 2;
        tile.make_masks(begin, end);
        tile.for_rows(begin, end, [&](i64 c, i64 t, i64 n) {
          tile.convolve(x, c, t, n, sums);
          A* const to = out.data ? out.at(c, t) : sums;
          const auto ahead = kAlongTime ? tile.ahead(source, c + lead, t) : tile.ahead(source, c, t + lead);
          for_lanes<A>(n, [=, from = sums.get(), kind = p.activation, own = tile.mask_of(p.taps - 1, t)](
                              i64 i, auto count) BT_INLINE {
            ahead(i);
            store(to + i, Tile::masked(math::activate(kind, load(from + i)), own, i, count), count);
          });
          if (!out.data) tile.write(to, c, t, n, result);
        });
      }

      if (!last || stop < p.length) continue;
      const auto newest = window.from(p.length - p.history);
      tile.read_samples(newest.begin, p.length, newest);
      for (i64 t = newest.begin; in.ids && t < p.length; ++t) {
        if (reaches(p, in.ids, b, t, p.length - 1)) continue;
        for (i64 c = 0; c < tile.width; ++c) *newest.at(c, t) = 0;
      }
      tile.write(newest, newest.begin, p.length, {last, p.last, newest.begin, p.history});
    }
  });
}

// One token of decoding, for a dense state and weight: each channel's few samples lie side by side, and with constant
// sizes the compiler sorts them into lanes with a few permutes.
template <int kTaps, int kHistory>
void step_channels(i64 n, const float* __restrict x, const float* __restrict weight, float* __restrict state,
                   float* __restrict sums) {
  for (i64 c = 0; c < n; ++c) {
    float samples[kHistory + 1], sum = sums[c];
    for (int i = 0; i < kHistory; ++i) samples[i] = state[c * kHistory + i];
    samples[kHistory] = x[c];
    for (int j = 0; j < kTaps; ++j) {
      const float w = weight[c * kTaps + j], sample = samples[kHistory + 1 - kTaps + j];
#if defined(BT_FUSED_MULTIPLY_ADD)
      sum = __builtin_fmaf(w, sample, sum);
#else
      sum += w * sample;
#endif
    }
    for (int i = 0; i < kHistory; ++i) state[c * kHistory + i] = samples[i + 1];
    sums[c] = sum;
  }
}

constexpr int kStepMostTaps = 4;

bool is_dense_step(const ConvParams& p) {
  const bool dense =
      p.weight.step == 1 && p.weight.stride[0] == p.taps && p.last.step == 1 && p.last.stride[1] == p.history;
  return dense && p.in_place && p.length == 1 && p.dilation == 1 && p.x.dtype != kF64 && p.taps > 1 &&
         p.taps <= kStepMostTaps && p.history <= p.taps;
}

void step(const Inputs& in, void* y, void* states) {
  constexpr i64 kPiece = 256;
  const ConvParams& p = in.p;
  const i64 pieces = ceil_div(p.channels, kPiece);
  parallel_for(p.batch * pieces, 2 * kPiece, [&](i64 begin, i64 end) {
    alignas(64) float sums[kPiece], staged_x[kPiece], staged_weight[kPiece * kStepMostTaps],
        staged_state[kPiece * kStepMostTaps];
    for (i64 task = begin; task < end; ++task) {
      const i64 b = task / pieces, c = task % pieces * kPiece, n = min(kPiece, p.channels - c);
      void* const stored = advance(states, p.last.dtype, offset(p.last, b, c));
      const float* x = read_row(advance(in.x, p.x.dtype, offset(p.x, b, c)), p.x.dtype, p.x.stride[1], n, staged_x);
      const float* weight =
          read_row(advance(in.weight, p.weight.dtype, c * p.taps), p.weight.dtype, 1, n * p.taps, staged_weight);
      float* state = const_cast<float*>(read_row(stored, p.last.dtype, 1, n * p.history, staged_state));
      if (in.bias) {
        read_block(matrix(in.bias, p.bias).at(0, c), 1, n, sums, 0);
      } else {
        fill(sums, n, 0.0f);
      }
      with_constant<kStepMostTaps - 1>(p.taps - 1, [&](auto reach) {
        constexpr int kTaps = reach.value + 1;
        (p.history == kTaps ? step_channels<kTaps, kTaps> : step_channels<kTaps, kTaps - 1>)(n, x, weight, state, sums);
      });
      if (state == staged_state) write_row(state, n * p.history, stored, p.last.dtype);
      for_lanes<float>(n, [&, kind = p.activation](i64 i, auto count)
                              BT_INLINE { store(sums + i, math::activate(kind, load(sums + i, count))); });
      write_row(sums, n, advance(y, p.y.dtype, offset(p.y, b, c)), p.y.dtype, p.y.stride[1]);
    }
  });
}

}  // namespace

void causal_conv(const ConvParams& p, const void* x, const void* weight, const void* bias, const void* initial,
                 const void* ids, void* y, void* last) {
  const Inputs in = {p, x, weight, bias, initial, ids};
  if (is_dense_step(p)) return step(in, y, last);
  with_tile_type(p, [&]<typename A>(A, auto along_time) { forward<A, along_time.value>(in, y, last); });
}

}  // namespace bt::cpu::BT_ISA
