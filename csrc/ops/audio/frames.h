// What comes before and after the transforms of a short-time Fourier transform. Frames and their spectra are dense
// [rows, frames, ...] in the arithmetic type, as the window and the gains are. The CPU kernels use one thread.
#pragma once
#include "common/operand.h"
#include "cpu/kernel.h"

namespace bt {

// Frame f starts at sample f hop - pad.
struct Framing {
  i64 n_fft, hop, pad;
};

// The signals and frames of one launch.
struct FramePiece {
  i64 row, rows, frame, frames;
};

// The frames that hold any of the samples from `first` to `last`. `end` is not limited to the number of frames.
struct Covering {
  i64 begin, end;
};

BT_FN Covering covering(BT_CONSTANT Framing& framing, i64 first, i64 last) {
  const i64 past = first + framing.pad - framing.n_fft;
  return {past < 0 ? 0 : past / framing.hop + 1, (last + framing.pad) / framing.hop + 1};
}

// frames[row, f, i] = window[i] x[row, f hop - pad + i]. Past its ends, x is its reflection, or zero.
struct CutParams {
  Framing framing;
  FramePiece piece;
  i64 length;
  Operand x;  // with a unit step
  int reflect;
};

BT_FN i64 reflected(i64 i, i64 length) { return i < 0 ? -i : i < length ? i : 2 * (length - 1) - i; }

// Moves spectra [rows, frames, bins, 2] to or from a spectrogram [rows, bins, frames, 2]. The bins that are real, the
// first and an even transform's last, are multiplied by `edge`, and their imaginary parts become 0.
struct TransposeSpectraParams {
  FramePiece piece;
  i64 bins, last_real;
  Operand z;  // a result is contiguous
  float edge;
};

// y[row, t] = gain[t] times the sum over f of window[i] frames[row, f, i], where i = t + pad - f hop, for `count`
// samples from `first`. With `envelope`, every frame is the window, and y is the sum's reciprocal, or 0.
struct OverlapParams {
  Framing framing;
  FramePiece piece;
  i64 first, count;
  Operand y;  // with a unit step
  int gained, envelope;
};

// Where the squared windows sum to no more than this, a sample counts as not covered. It is where torch.istft gives up.
BT_CONST float kMinEnvelope = 1e-11f;

BT_CPU_KERNEL(cut_frames, const CutParams& p, const void* x, const void* window, void* frames)
BT_CPU_KERNEL(put_spectra, const TransposeSpectraParams& p, const void* spectra, void* z)
BT_CPU_KERNEL(get_spectra, const TransposeSpectraParams& p, const void* z, void* spectra)
BT_CPU_KERNEL(overlap_add, const OverlapParams& p, const void* frames, const void* window, const void* gains, void* y)

}  // namespace bt
