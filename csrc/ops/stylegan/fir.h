// Resampling filters, alone or around an activation. Everything between the input and the result exists only a tile or
// a few rows at a time, and no zero that upsampling inserts is ever stored or multiplied.
#pragma once
#include "common/images.h"
#include "cpu/kernel.h"

namespace bt {

// Tap k of output o meets input i where i up + before = o down + k.
struct FirAxis {
  i64 up, down, taps, before;
};

// One pass. The weights are [y taps, x taps], and are read backwards unless it `correlates`.
struct FirPass {
  FirAxis y, x;
  Real gain;
  int correlates;
};

// A separable filter is two passes over the same weights, and a missing one has the single weight 1.
struct FirFilter {
  FirPass pass[2];
  int passes, weighted;
};

// Some rows and columns of an image, which may reach outside it.
struct Patch {
  i64 top, left, height, width;
};

// The size does not depend on the place.
BT_FN Patch source_patch(BT_CONSTANT FirPass& f, Patch to) {
  return {signed_ceil_div(to.top * f.y.down - f.y.before, f.y.up),
          signed_ceil_div(to.left * f.x.down - f.x.before, f.x.up),
          fast_div((to.height - 1) * f.y.down + f.y.taps - 1, f.y.up) + 1,
          fast_div((to.width - 1) * f.x.down + f.x.taps - 1, f.x.up) + 1};
}

// What pass `first` reads, for the filter to fill a patch.
BT_FN Patch source_patch(BT_CONSTANT FirFilter& f, Patch to, int first = 0) {
  for (int i = f.passes - 1; i >= first; --i) to = source_patch(f.pass[i], to);
  return to;
}

// The first input that output o meets, and at which tap. The next is `up` taps further.
struct Phase {
  i64 input, tap;
};

BT_FN Phase phase_of(BT_CONSTANT FirAxis& axis, i64 o) {
  const i64 position = o * axis.down - axis.before, input = signed_ceil_div(position, axis.up);
  return {input, input * axis.up - position};
}

template <typename A>
BT_FN A fir_weight(BT_CONSTANT FirPass& f, int weighted, BT_GLOBAL const A* weights, i64 tap) {
  return weighted ? A(weights[f.correlates ? tap : f.y.taps * f.x.taps - 1 - tap]) : A(1);
}

// What happens between the two filters: nothing; the leaky ReLU; or for a derivative, a product with the leaky ReLU's
// slope. That slope is taken at `guide`, the forward's input, after the filter `guiding`.
enum Between : int { kNothingBetween, kLeakyBetween, kSlopeBetween };

// The images are contiguous. Weights and the bias are too, in the arithmetic type. The bias is added to the guide if
// there is one, and else to x.
struct FirParams {
  Images x, guide, y;
  FirFilter first, guiding, second;
  Between between;
  Real slope, gain, limit;
  i64 biased_channels;          // or 0
  i64 tile_height, tile_width;  // for a GPU
};

BT_CPU_KERNEL(fir, const FirParams& p, const void* x, const void* guide, const void* bias, const void* first,
              const void* guiding, const void* second, void* y)

// One pass over whole images, which on a CPU have their channels last.
struct FirPassParams {
  Images from, to;
  FirPass f;
  int weighted;
};

BT_CPU_KERNEL(fir_pass, const FirPassParams& p, const void* from, const void* weights, void* to)

}  // namespace bt
