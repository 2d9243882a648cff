#include "cpu/rows.h"
#include "ops/recurrent/causal_conv_cpu.h"

namespace bt::cpu::BT_ISA {
namespace {

using namespace conv;

struct Gradients {
  const void *y, *last;
  void *x, *initial, *partials;
};

template <typename A, bool kAlongTime>
class Backward {
  using Tile = conv::Tile<A, kAlongTime>;
  using View = typename Tile::View;

 public:
  static constexpr i64 kChannels = Tile::kChannels;

  Backward(const ConvBackwardParams& params, const Inputs& in, const Gradients& grads)
      : out(params), p(in.p), in(in), grads(grads) {}

  void run(i64 b, i64 chunk, i64 channel) {
    tile.move_to(b, channel);
    fill<A>(totals, (p.taps + 1) * kChannels, 0);
    const i64 start = out.first + chunk * out.chunk, stop = min(start + out.chunk, p.length);
    for (i64 begin = start; begin < stop; begin += longest) {
      // These samples reach tokens up to `horizon`.
      const i64 end = min(begin + longest, stop), first = max<i64>(begin, 0), horizon = end + reach;
      const View x = tile.samples(first - reach, max(first, min(horizon, p.length)), window),
                 grad = grad_pre.from(begin);
      tile.make_masks(begin, horizon);
      tile.read({{grads.y, p.y, 0, p.length}}, begin, horizon, grad);
      if (p.activation != kIdentity || in.ids) through_activation(x, first, min(horizon, p.length), grad);
      if (grads.partials && first < end) add_to_totals(x, grad, first, end);
      through_filter(b, grad, begin, end);
    }
    if (!grads.partials) return;
    A* const row = static_cast<A*>(grads.partials) + offset(out.partials, b * out.chunks + chunk);
    for (i64 c = 0; c < tile.width; ++c) {
      for (i64 j = 0; j < p.taps; ++j) row[(channel + c) * p.taps + j] = totals[j * kChannels + c];
      row[p.channels * p.taps + channel + c] = totals[p.taps * kChannels + c];
    }
  }

 private:
  void through_activation(View x, i64 begin, i64 end, View grad) const {
    tile.for_rows(begin, end, [&](i64 c, i64 t, i64 n) {
      tile.convolve(x, c, t, n, sums);
      const i64 next_c = kAlongTime ? c + kChannels : c, next_t = kAlongTime ? t : t + longest;
      const auto next_x = tile.ahead({in.x, p.x, 0, p.length}, next_c, next_t),
                 next_grad = tile.ahead({grads.y, p.y, 0, p.length}, next_c, next_t);
      for_lanes<A>(n, [=, pre = sums.get(), row = grad.at(c, t), kind = p.activation,
                       own = tile.mask_of(p.taps - 1, t)](i64 i, auto count) BT_INLINE {
        next_x(i);
        next_grad(i);
        store(row + i,
              Tile::masked(load(row + i, count) * math::activation_derivative(kind, 1, load(pre + i)), own, i, count),
              count);
      });
    });
  }

  // The bias is one more tap, whose samples are ones.
  void add_to_totals(View x, View grad, i64 begin, i64 end) const {
    for (i64 j = 0; j <= p.taps; ++j) {
      const i64 lag = reach - j * p.dilation;
      const bool is_bias = j == p.taps;
      A* const total = totals + j * kChannels;
      tile.for_rows(begin, end, [&](i64 c, i64 t, i64 n) {
        const auto term = [=, grad_values = grad.at(c, t), sample = x.at(c, is_bias ? t : t - lag),
                           mask = is_bias ? nullptr : tile.mask_of(j, t)](i64 i, auto count) BT_INLINE {
          return is_bias ? load(grad_values + i, count)
                         : load(grad_values + i, count) * Tile::masked(load(sample + i, count), mask, i, count);
        };
        if constexpr (kAlongTime) {
          total[c] += reduce_row<Sum, A>(n, term);
        } else {
          for_lanes<A>(n, [=](i64 i, auto count) BT_INLINE { store(total + i, load(total + i) + term(i, count)); });
        }
      });
    }
  }

  void through_filter(i64 b, View grad, i64 begin, i64 end) const {
    const Signal grad_x = {grads.x, out.grad_x, 0, p.length};
    const i64 newest = max(begin, p.length - reach);
    if (begin >= 0 && (!grads.last || newest >= end)) {
      return tile.for_rows(begin, end, [&](i64 c, i64 t, i64 n) {
        tile.correlate(grad, c, t, n, sums);
        tile.write(sums, c, t, n, grad_x);
      });
    }
    // At either end, some samples are also a state's. x is no longer needed, and `grad` soon is not.
    const View result = window.from(begin);
    tile.for_rows(begin, end, [&](i64 c, i64 t, i64 n) { tile.correlate(grad, c, t, n, result.at(c, t)); });
    if (grads.last && newest < end) tile.read({{grads.last, p.last, p.length - reach, reach}}, newest, end, grad);
    for (i64 t = newest; grads.last && t < end; ++t) {
      if (!reaches(p, in.ids, b, t, p.length - 1)) continue;
      for (i64 c = 0; c < tile.width; ++c) *result.at(c, t) += *grad.at(c, t);
    }
    tile.write(result, begin, end, {grads.initial, out.grad_initial, -reach, reach});
    tile.write(result, begin, end, grad_x);
  }

  const ConvBackwardParams& out;
  const ConvParams& p;
  const Inputs& in;
  const Gradients& grads;
  const i64 reach = reach_of(p), longest = min(tile_length(p), p.length - out.first);
  Tile tile{in, longest + reach};
  const typename Tile::Buffer window{tile, longest + 2 * reach}, grad_pre{tile, longest + reach};
  const Scratch<A> sums{round_up(max(longest + reach, kChannels), kLanes<A>)}, totals{(p.taps + 1) * kChannels};
};

}  // namespace

void causal_conv_backward(const ConvBackwardParams& p, const void* x, const void* weight, const void* bias,
                          const void* initial, const void* ids, const void* grad, const void* grad_last, void* grad_x,
                          void* grad_initial, void* partials) {
  const Inputs in = {p.base, x, weight, bias, initial, ids};
  const Gradients grads = {grad, grad_last, grad_x, grad_initial, partials};
  with_tile_type(p.base, [&]<typename A>(A, auto along_time) {
    using Task = Backward<A, along_time.value>;
    const i64 strips = ceil_div(p.base.channels, Task::kChannels);
    const i64 cost = 4 * min(Task::kChannels, p.base.channels) * min(p.chunk, p.base.length - p.first);
    parallel_tasks(p.base.batch * p.chunks * strips, cost, [&](i64 task) {
      Task(p, in, grads).run(task / strips / p.chunks, task / strips % p.chunks, task % strips * Task::kChannels);
    });
  });
}

}  // namespace bt::cpu::BT_ISA
