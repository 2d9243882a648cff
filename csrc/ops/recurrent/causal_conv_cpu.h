// A tile of the causal convolution: some channels by some tokens. Its lanes run along time or along the channels, and
// its rows along the other.
#pragma once
#include "cpu/block.h"
#include "cpu/threads.h"
#include "ops/recurrent/causal_conv.h"

namespace bt::cpu::BT_ISA::conv {

struct Inputs {
  const ConvParams& p;
  const void *x, *weight, *bias, *initial, *ids;
};

// A tensor [batch, channels, length] whose first sample is at time `begin`.
struct Signal {
  const void* data;
  const Operand& t;
  i64 begin, length;
};

template <typename A, bool kAlongTime>
class Tile {
 public:
  static constexpr i64 kChannels = kAlongTime ? 8 : 512;

  // Samples of the tile's channels, from time `begin` on.
  struct View {
    A* data;
    i64 pitch, begin;

    BT_FN i64 time_step() const { return kAlongTime ? 1 : pitch; }
    BT_FN A* at(i64 c, i64 t) const {
      return kAlongTime ? data + c * pitch + (t - begin) : data + (t - begin) * pitch + c;
    }
  };

  class Buffer {
   public:
    BT_FN Buffer(const Tile& tile, i64 length)
        : pitch_(kAlongTime ? round_up(length, kLanes<A>) + kLanes<A> : tile.padded_),
          memory_(pitch_ * (kAlongTime ? kChannels : length)) {}
    BT_FN View from(i64 begin) const { return {memory_, pitch_, begin}; }

   private:
    i64 pitch_;
    Scratch<A> memory_;
  };

  // Masks are for up to `longest` tokens.
  Tile(const Inputs& in, i64 longest)
      : in_(in),
        p_(in.p),
        mask_pitch_(longest),
        masks_(in.ids ? p_.taps * longest : 0),
        ids_(in.ids ? longest + reach_of(p_) : 0) {}

  i64 width = 0;  // in channels

  void move_to(i64 b, i64 channel) {
    b_ = b;
    if (width > 0 && channel == channel_) return;
    channel_ = channel;
    width = min(kChannels, p_.channels - channel);
    read_block<A>(matrix(in_.weight, p_.weight).at(channel, 0).transposed(), p_.taps, width, weights_, padded_);
    A* const bias = weights_ + p_.taps * padded_;
    if (in_.bias) {
      read_block(matrix(in_.bias, p_.bias).at(0, channel), 1, width, bias, 0);
    } else {
      fill<A>(bias, width, 0);
    }
  }

  // Calls body(c, t, n) for the start and length of each row of a span of time.
  template <typename Body>
  BT_FN void for_rows(i64 begin, i64 end, Body&& body) const {
    for (i64 row = 0; begin < end && row < (kAlongTime ? width : end - begin); ++row) {
      if (kAlongTime) {
        body(row, begin, end - begin);
      } else {
        body(0, begin + row, width);
      }
    }
  }

  BT_FN Block block_of(const Signal& s, i64 t) const {
    const Block all = {advance(s.data, s.t.dtype, offset(s.t, b_)), s.t.dtype, s.t.stride[1], s.t.step};
    const Block own = all.at(channel_, t - s.begin);
    return kAlongTime ? own : own.transposed();
  }

  // A view of the signal itself, if it holds the whole span as dense rows of A, and else a null one.
  View direct(const Signal& s, i64 begin, i64 end) const {
    if (s.t.dtype != DTypeOf<A>::value || begin < s.begin || end > s.begin + s.length) return {};
    const Block block = block_of(s, begin);
    return block.step == 1 ? View{static_cast<A*>(const_cast<void*>(block.data)), block.stride, begin} : View{};
  }

  // Reads the span from signals that follow one another. What none of them covers is zero.
  void read(std::initializer_list<Signal> signals, i64 begin, i64 end, View to) const {
    const auto clear = [&](i64 until) {
      for_rows(begin, until, [&](i64 c, i64 t, i64 n) { fill<A>(to.at(c, t), n, 0); });
    };
    for (const Signal& s : signals) {
      const i64 first = max(begin, s.begin), n = min(end, s.begin + s.length) - first;
      if (!s.data || n <= 0) continue;
      clear(first);
      read_block(block_of(s, first), kAlongTime ? width : n, kAlongTime ? n : width, to.at(0, first), to.pitch);
      begin = first + n;
    }
    clear(end);
  }

  void read_samples(i64 begin, i64 end, View to) const {
    read({{in_.initial, p_.initial, -p_.history, p_.history}, {in_.x, p_.x, 0, p_.length}}, begin, end, to);
  }

  View samples(i64 begin, i64 end, const Buffer& staging) const {
    if (const View view = direct({in_.x, p_.x, 0, p_.length}, begin, end); view.data) return view;
    read_samples(begin, end, staging.from(begin));
    return staging.from(begin);
  }

  void write(const A* row, i64 c, i64 t, i64 n, const Signal& to) const {
    const Block block = block_of(to, t).at(c, 0);
    write_row(row, n, const_cast<void*>(block.data), block.dtype, block.step);
  }

  // Writes the part of the span that the signal covers.
  void write(View from, i64 begin, i64 end, const Signal& to) const {
    if (!to.data) return;
    for_rows(max(begin, to.begin), min(end, to.begin + to.length),
             [&](i64 c, i64 t, i64 n) { write(from.at(c, t), c, t, n, to); });
  }

  // Prefetches a row of a signal, a vector at a time, from a loop that is bound by its arithmetic.
  struct Prefetch {
    const char* start;
    i64 size;
    BT_FN void operator()(i64 i) const { __builtin_prefetch(start + i * size, 0, 2); }
  };
  BT_FN Prefetch ahead(const Signal& s, i64 c, i64 t) const {
    return {static_cast<const char*>(block_of(s, t).at(c, 0).data), size_of(s.t.dtype)};
  }

  // For each tap and token of the span, whether the tap's sample reaches the token.
  void make_masks(i64 begin, i64 end) {
    if (!in_.ids) return;
    using Bits = std::conditional_t<sizeof(A) == 4, int32_t, int64_t>;
    const i64 reach = reach_of(p_), n = end - begin;
    i64* const ids = ids_ + reach;
    for (i64 i = -reach; i < n; ++i) ids[i] = begin + i < p_.length ? id_at(p_, in_.ids, b_, begin + i) : -1;
    for (i64 j = 0; j < p_.taps; ++j) {
      Bits* const mask = reinterpret_cast<Bits*>(masks_ + j * mask_pitch_);
      const i64* const earlier = ids_ + j * p_.dilation;
      for (i64 i = 0; i < n; ++i) mask[i] = -Bits((ids[i] >= 0) & (ids[i] == earlier[i]));
    }
    masks_begin_ = begin;
  }

  BT_FN const A* mask_of(i64 tap, i64 t) const {
    return in_.ids ? masks_ + tap * mask_pitch_ + (t - masks_begin_) : nullptr;
  }

  template <typename Count>
  static BT_FN Vec<A> masked(Vec<A> v, const A* mask, i64 i, Count count) {
    return !mask ? v : kAlongTime ? v & load(mask + i, count) : v & Vec<A>(*mask);
  }

  // The activation's argument for a row.
  void convolve(View x, i64 c, i64 t, i64 n, A* to) const {
    filter(x.at(c, t - reach_of(p_)), p_.dilation * x.time_step(), mask_of(0, t), mask_pitch_, true, c, n, to);
  }

  // Its adjoint: what a row of samples gets from the tokens that they reach.
  void correlate(View grad, i64 c, i64 t, i64 n, A* to) const {
    const i64 last = t + reach_of(p_);
    filter(grad.at(c, last), -p_.dilation * grad.time_step(), mask_of(0, last), mask_pitch_ - p_.dilation, false, c, n,
           to);
  }

 private:
  void filter(const A* from, i64 jump, const A* masks, i64 mask_jump, bool biased, i64 c, i64 n, A* to) const {
    const A* const weights = weights_ + c;
    const i64 taps = p_.taps, pitch = padded_;
    const auto run = [=]<int kVectors>(i64 i, auto count) BT_INLINE {
      const auto weight = [=](i64 j, i64 at) BT_INLINE {
        return kAlongTime ? Vec<A>(weights[j * pitch]) : load(weights + j * pitch + at);
      };
      Vec<A> sums[kVectors];
      BT_UNROLLED
      for (int v = 0; v < kVectors; ++v) sums[v] = biased ? weight(taps, i + v * kLanes<A>) : Vec<A>(0);
      for (i64 j = 0; j < taps; ++j) {
        const A* const mask = masks ? masks + j * mask_jump : nullptr;
        BT_UNROLLED
        for (int v = 0; v < kVectors; ++v) {
          const i64 at = i + v * kLanes<A>;
          sums[v] = math::fma(weight(j, at), masked(load(from + j * jump + at, count), mask, at, count), sums[v]);
        }
      }
      BT_UNROLLED
      for (int v = 0; v < kVectors; ++v) store(to + i + v * kLanes<A>, sums[v]);
    };
    i64 i = 0;
    for (; i + 4 * kLanes<A> <= n; i += 4 * kLanes<A>) run.template operator()<4>(i, Full{});
    for_lanes<A>(n - i, [&](i64 rest, auto count) BT_INLINE { run.template operator()<1>(i + rest, count); });
  }

  const Inputs in_;
  const ConvParams& p_;
  const i64 padded_ = round_up(min(kChannels, p_.channels), kLanes<A>), mask_pitch_;
  const Scratch<A> weights_{(p_.taps + 1) * padded_};  // a row for each tap, and one for the bias
  const Scratch<A> masks_;
  const Scratch<i64> ids_;
  i64 b_ = 0, channel_ = 0, masks_begin_ = 0;
};

// Calls body(A{}, bool_constant<kAlongTime>).
template <typename Body>
BT_FN void with_tile_type(const ConvParams& p, Body&& body) {
  with_arithmetic_type(p.x.dtype, [&](auto zero) {
    if (lanes_along_time(p)) {
      body(zero, std::true_type{});
    } else {
      body(zero, std::false_type{});
    }
  });
}

}  // namespace bt::cpu::BT_ISA::conv
