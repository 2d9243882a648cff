// The anti-aliased snake, a tile of one channel at a time, so that the doubled signal never reaches memory.
//
// A filter F with centre c joins sample t to sample m of the doubled signal by tap m - 2t + c. It is used both ways:
//
//   spread(F, a)[m] = sum over t of F[m - 2t + c] a[t]       merge(F, b)[t] = sum over m of F[m - 2t + c] b[m]
//
// The result is merge(down, snake(spread(2 up, x))), where x and the activations repeat their end values. The gradient
// is merge(2 up, slope spread(down, grad)), where what falls past an end is added to that end.
//
// The doubled signal is held as its even and odd samples. No tap reaches further than `reach` positions, and a tile's
// buffers start this many before its first: 3 reach for inputs, 2 reach for the doubled signal, and 1 for results.
#pragma once
#include "common/operand.h"
#include "cpu/kernel.h"

namespace bt {

BT_CONST int kMaxTaps = 64, kMaxReach = kMaxTaps / 4;

// The positions of the doubled signal that a tile holds, its margins included.
BT_CONST int kFilteredSpan = 1024;

// With d = k + shift, tap k joins result i to position i + d / 2 of the samples whose parity is d's, and position i of
// those to input i + 2 reach - d / 2.
struct SnakeFilter {
  int taps, shift;  // 2 reach - c
  i64 step;
  DType dtype;
};

struct FilteredParams {
  i64 batch, channels, length, tiles;
  int reach, tile;
  Operand x, grad, out, alpha, beta;
  SnakeFilter up, down;
  int tied;  // alpha serves as beta too
};

// A tile of `count` samples from `start`. The signal's last sample is at `last` in the doubled buffers, if that is
// less than `extent`, their length.
struct SnakeTile {
  i64 start;
  int count, extent, last, reach;
};

BT_FN SnakeTile snake_tile(BT_CONSTANT FilteredParams& p, i64 tile) {
  const i64 start = tile * p.tile, left = p.length - start;
  const int count = int(min(left, i64(p.tile))), extent = count + 4 * p.reach;
  return {start, count, extent, int(min(left - 1 + 2 * p.reach, i64(extent))), p.reach};
}

// The sum of some values, which become 0.
template <typename A>
BT_FN A sum_and_clear(BT_SHARED A* values, int begin, int end) {
  A sum = 0;
  for (int i = begin; i < end; ++i) {
    sum += values[i];
    values[i] = 0;
  }
  return sum;
}

// The adjoints of repeating the end values: of the doubled signal, and of the input.
template <typename A>
BT_FN void fold_doubled(SnakeTile s, BT_SHARED A* even, BT_SHARED A* odd) {
  if (s.start == 0) even[2 * s.reach] += sum_and_clear(even, 0, 2 * s.reach) + sum_and_clear(odd, 0, 2 * s.reach);
  if (s.last < s.extent)
    odd[s.last] += sum_and_clear(even, s.last + 1, s.extent) + sum_and_clear(odd, s.last + 1, s.extent);
}

template <typename A>
BT_FN void fold_results(SnakeTile s, BT_SHARED A* results) {
  const int end = s.reach + s.count;
  if (s.start == 0) results[s.reach] += sum_and_clear(results, 0, s.reach);
  if (s.last == end + s.reach - 1) results[end - 1] += sum_and_clear(results, end, end + s.reach);
}

// `partials` is [2, channels, batch, tiles]: each tile's share of the gradients of alpha and beta. Without a grad, this
// is the forward pass.
BT_CPU_KERNEL(filtered_snake, const FilteredParams& p, const void* grad, const void* x, const void* alpha,
              const void* beta, const void* up, const void* down, void* out, void* partials)

}  // namespace bt
