#include "ops/audio/filtered_snake.h"

#include "cpu/block.h"
#include "cpu/lanes.h"
#include "cpu/threads.h"
#include "ops/audio/snake.h"

namespace bt::cpu::BT_ISA {
namespace {

// Enough independent accumulators to hide the latency of the filter, and of the activation after it.
constexpr int kChains = kRegisters >= 16 ? 8 : 4;

// Loops run to a whole number of chains, past a buffer's values. An odd number of cache lines keeps rows in
// different sets.
constexpr i64 kPitch = kFilteredSpan + 208;

// The channels of a channels-last task: a cache line of float32.
constexpr i64 kGroup = 16;

template <typename A>
struct Taps {
  alignas(64) A values[kMaxTaps];
  int count, shift;

  Taps(const SnakeFilter& filter, const void* data, A scale) : count(filter.taps), shift(filter.shift) {
    read_block(Block{data, filter.dtype, 0, filter.step}, 1, count, values, 0);
    for (int k = 0; k < count; ++k) values[k] *= scale;
  }
};

template <typename A>
BT_FN void add_tap(Vec<A>* sums, A tap, const A* from) {
  BT_UNROLLED
  for (int v = 0; v < kChains; ++v) sums[v] = math::fma(Vec<A>(tap), load(from + v * kLanes<A>), sums[v]);
}

// Calls finish(i, sums) for each kChains vectors of the doubled signal's samples of one parity.
template <typename A, typename Finish>
BT_FN void spread(const Taps<A>& taps, const A* in, SnakeTile s, int parity, Finish&& finish) {
  const int first = (parity + taps.shift) & 1, count = taps.count;
  const A* newest = in + 2 * s.reach - (first + taps.shift) / 2;
  for (int i = 0; i < s.extent; i += kChains * kLanes<A>) {
    Vec<A> sums[kChains];
    BT_UNROLLED
    for (int v = 0; v < kChains; ++v) sums[v] = Vec<A>(0);
    const A* from = newest + i;
    for (int k = first; k < count; k += 2) add_tap(sums, taps.values[k], from--);
    finish(i, sums);
  }
}

// Calls finish(i, sample, phase) for each vector of them. The phases of a batch come first: the activation as a whole
// is too long a chain for a processor to overlap with the next.
template <typename A, typename Finish>
BT_FN void upsample(const Taps<A>& taps, const A* x, SnakeTile s, int parity, math::Rate<Vec<A>> rate,
                    Finish&& finish) {
  spread(taps, x, s, parity, [&](int i, const Vec<A>* sums) BT_INLINE {
    Vec<A> phases[kChains];
    BT_UNROLLED
    for (int v = 0; v < kChains; ++v) phases[v] = math::phase_of(sums[v], rate);
    BT_UNROLLED
    for (int v = 0; v < kChains; ++v) finish(i + v * kLanes<A>, sums[v], phases[v]);
  });
}

// The rows to prefetch while a tile is computed: its output, and the next tile's inputs.
struct Prefetch {
  const void* rows[3];
  i64 element_size;  // 0 to prefetch nothing
};

// Results `begin` to `end`.
template <typename A>
void merge(const Taps<A>& taps, const A* doubled, int begin, int end, A* results, const Prefetch ahead) {
  for (int i = begin; i < end; i += kChains * kLanes<A>) {
    for (i64 byte = 0; byte < kChains * kLanes<A> * ahead.element_size; byte += 64) {
      for (const void* row : ahead.rows)
        __builtin_prefetch(static_cast<const char*>(row) + i * ahead.element_size + byte, 0, 2);
    }
    Vec<A> sums[kChains];
    BT_UNROLLED
    for (int v = 0; v < kChains; ++v) sums[v] = Vec<A>(0);
    for (int parity = 0; parity < 2; ++parity) {
      const int first = (parity + taps.shift) & 1;
      const A* from = doubled + parity * kPitch + i + (first + taps.shift) / 2;
      for (int k = first; k < taps.count; k += 2) add_tap(sums, taps.values[k], from++);
    }
    BT_UNROLLED
    for (int v = 0; v < kChains; ++v) store(results + i + v * kLanes<A>, sums[v]);
  }
}

template <typename A>
void forward(const Taps<A>& up, const Taps<A>& down, const math::SnakeConstants<Vec<A>> constants, SnakeTile s,
             const A* x, A* doubled, A* results, const Prefetch& ahead) {
  A *even = doubled, *odd = doubled + kPitch;
  for (int parity = 0; parity < 2; ++parity) {
    A* to = doubled + parity * kPitch;
    upsample(up, x, s, parity, constants.rate, [=](int i, Vec<A> sample, Vec<A> phase) BT_INLINE {
      store(to + i, math::snake(sample, phase, constants));
    });
  }
  for (int i = 0; s.start == 0 && i < 2 * s.reach; ++i) even[i] = odd[i] = even[2 * s.reach];
  for (int i = s.last + 1; i < s.extent; ++i) even[i] = odd[i] = odd[s.last];
  merge(down, doubled, s.reach, s.reach + s.count, results, ahead);
}

// Returns the tile's sums for the parameters.
template <typename A>
math::SnakeGradients<Vec<A>> backward(const Taps<A>& up, const Taps<A>& down,
                                      const math::SnakeConstants<Vec<A>> constants, SnakeTile s, const A* grad,
                                      const A* x, A* doubled, A* results, const Prefetch& ahead) {
  using V = Vec<A>;
  for (int parity = 0; parity < 2; ++parity) {
    A* to = doubled + parity * kPitch;
    spread(down, grad, s, parity, [=](int i, const V* sums) BT_INLINE {
      BT_UNROLLED
      for (int v = 0; v < kChains; ++v) store(to + i + v * kLanes<A>, sums[v]);
    });
  }
  fold_doubled(s, doubled, doubled + kPitch);

  V alpha(0), beta(0);
  const V low(A(2 * s.reach)), high(A(2 * s.reach + s.count));
  for (int parity = 0; parity < 2; ++parity) {
    A* at = doubled + parity * kPitch;
    V position = V::arange(A(0), A(1));
    upsample(up, x, s, parity, constants.rate, [&](int i, V sample, V phase) BT_INLINE {
      const math::SnakeGradients<V> g = math::snake_gradients(load(at + i), sample, phase, constants);
      const V own = (position >= low) & (position < high);
      store(at + i, g.x);
      alpha = alpha + (g.alpha & own);
      beta = beta + (g.beta & own);
      position = position + V(kLanes<A>);
    });
  }
  merge(up, doubled, 0, s.count + 2 * s.reach, results, ahead);
  fold_results(s, results);
  return {V(0), V(sum_lanes(alpha)), V(sum_lanes(beta))};
}

// A tile of each of `rows` channels, with its margins. Past the signal's ends they repeat it, or are zero.
template <typename A>
void read_tiles(const Block& signals, i64 rows, i64 length, SnakeTile s, bool repeat, A* to) {
  const i64 origin = s.start - 3 * s.reach, size = s.count + 6 * s.reach;
  const i64 begin = max<i64>(-origin, 0), end = min(size, length - origin);
  read_block(signals.at(0, origin + begin), rows, end - begin, to + begin, kPitch);
  for (i64 row = 0; row < rows; ++row, to += kPitch) {
    for (i64 i = 0; i < begin; ++i) to[i] = repeat ? to[begin] : 0;
    for (i64 i = end; i < size; ++i) to[i] = repeat ? to[end - 1] : 0;
  }
}

template <typename A>
void write_tiles(const A* from, i64 rows, i64 count, const Block& to) {
  if (to.step == 1) return write_row(from, count, const_cast<void*>(to.data), to.dtype);
  const Block positions = {from, DTypeOf<A>::value, 1, kPitch};
  if (to.dtype == positions.dtype && rows % kLanes<A> == 0)
    return read_block(positions, count, rows, static_cast<A*>(const_cast<void*>(to.data)), to.step);
  constexpr i64 kTransposed = 64;
  alignas(64) A transposed[kTransposed * kGroup];
  for (i64 first = 0; first < count; first += kTransposed) {
    const i64 n = min(kTransposed, count - first);
    read_block(positions.at(first, 0), n, rows, transposed, kGroup);
    for (i64 i = 0; i < n; ++i)
      write_row(transposed + i * kGroup, rows, const_cast<void*>(to.at(0, first + i).data), to.dtype);
  }
}

template <typename A>
BT_FN Vec<A> parameter(const void* data, const Operand& t, i64 channel) {
  alignas(64) A staging[kLanes<A>];
  return Vec<A>(*read_row(advance(data, t.dtype, channel * t.step), t.dtype, 1, 1, staging));
}

}  // namespace

void filtered_snake(const FilteredParams& p, const void* grad, const void* x, const void* alpha, const void* beta,
                    const void* up_filter, const void* down_filter, void* out, void* partials) {
  const i64 group = p.out.step == 1 ? 1 : min(kGroup, p.channels), groups = ceil_div(p.channels, group);
  with_arithmetic_type(p.x.dtype, [&]<typename A>(A) {
    const Taps<A> up(p.up, up_filter, 2), down(p.down, down_filter, 1);
    parallel_for(p.batch * groups * p.tiles, 8 * group * min<i64>(p.length, p.tile), [&](i64 begin, i64 end) {
      // A channel's results take the place of its input. Nothing that the loops read past the values is left undefined.
      const i64 room = ((grad ? 2 : 1) * group + 2) * kPitch;
      const Scratch<A> memory(room);
      fill<A>(memory, room, 0);
      A *doubled = memory, *tiles = doubled + 2 * kPitch, *grads = tiles + group * kPitch;
      for (i64 task = begin; task < end; ++task) {
        // In the order of memory.
        const i64 b = task / (groups * p.tiles), tile = (group > 1 ? task / groups : task) % p.tiles;
        const i64 first = (group > 1 ? task : task / p.tiles) % groups * group;
        const i64 rows = min(group, p.channels - first);
        const SnakeTile s = snake_tile(p, tile);
        const auto signals = [&](const void* data, const Operand& t) {
          return Block{advance(data, t.dtype, offset(t, b, first)), t.dtype, t.stride[1], t.step};
        };
        const Block in = signals(x, p.x), upstream = grad ? signals(grad, p.grad) : in,
                    to = signals(out, p.out).at(0, s.start);
        const i64 next = s.start + s.count;
        const Prefetch ahead = {{to.data, in.at(0, next).data, upstream.at(0, next).data},
                                group > 1 ? 0 : size_of(p.x.dtype)};
        read_tiles(in, rows, p.length, s, true, tiles);
        if (grad) read_tiles(upstream, rows, p.length, s, false, grads);
        for (i64 row = 0; row < rows; ++row) {
          const i64 channel = first + row;
          const auto constants =
              math::snake_constants(parameter<A>(alpha, p.alpha, channel), parameter<A>(beta, p.beta, channel));
          A* own = tiles + row * kPitch;
          if (!grad) {
            forward(up, down, constants, s, own, doubled, own, ahead);
            continue;
          }
          const auto sums = backward(up, down, constants, s, grads + row * kPitch, own, doubled, own, ahead);
          const auto totals = math::snake_totals(sums.alpha, sums.beta, constants.inverse_beta, p.tied);
          A* share = static_cast<A*>(partials) + (channel * p.batch + b) * p.tiles + tile;
          store(share, totals.alpha, 1);
          store(share + p.channels * p.batch * p.tiles, totals.beta, 1);
        }
        write_tiles(tiles + s.reach, rows, s.count, to);
      }
    });
  });
}

}  // namespace bt::cpu::BT_ISA
