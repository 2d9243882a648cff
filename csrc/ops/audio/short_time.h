// The two directions of a short-time transform, without any scaling. With the right window and edge, each is also the
// other's adjoint. The results are contiguous and not empty, and a window is n_fft long and in the arithmetic type.
#pragma once
#include "host/check.h"
#include "ops/audio/frames.h"

namespace bt {

// From signals [..., length] to a spectrogram [..., bins, frames, 2]. `reflect` and `edge` are as the kernels take
// them.
void analyse(const Check& check, const Framing& framing, const Tensor& x, const Tensor& window, bool reflect,
             float edge, const Tensor& z);

// The way back. `gains` is [length], or undefined.
void synthesise(const Check& check, const Framing& framing, const Tensor& z, const Tensor& window, float edge,
                const Tensor& gains, const Tensor& y);

// For each of `length` samples, the reciprocal of the sum of the squared windows that hold it, or 0.
Tensor envelope_gains(const Check& check, const Framing& framing, const Tensor& window, i64 frames, i64 length);

}  // namespace bt
