// A launch has all of a call's signals and samples, and its frames from the first.
#pragma once
#include "gpu/element.h"
#include "ops/audio/frames.h"

namespace bt {
namespace gpu {

// A thread has a pack of a frame.
struct CutFrames {
  typedef CutParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = kFlatThreads;

  static BT_FN void run(Place at, BT_SHARED Shared&, BT_CONSTANT Params& p, BT_GLOBAL const void* x,
                        BT_GLOBAL const void* window, BT_GLOBAL void* frames) {
    const i64 n = p.framing.n_fft;
    const Cell cell = flat_cell(at, n);
    i64 row = cell.row;
    const i64 first = pop_index(row, p.piece.frames) * p.framing.hop - p.framing.pad + cell.column;
    if (row >= p.piece.rows) return;
    Pack samples;
    if (first >= 0 && first + kPack <= p.length) {
      samples = load(x, span(p.x, offset(p.x, row), first, p.length));
    } else {
      BT_UNROLL
      for (int i = 0; i < kPack; ++i) {
        const i64 t = p.reflect ? reflected(first + i, p.length) : first + i;
        samples.v[i] = load_one(x, p.x.dtype, offset(p.x, row) + t, t >= 0 && t < p.length);
      }
    }
    const Pack weights = load(window, Span{cell.column, 1, n - cell.column, kF32, 1});
    BT_UNROLL
    for (int i = 0; i < kPack; ++i) samples.v[i] *= weights.v[i];
    store(frames, Span{cell.row * n + cell.column, 1, n - cell.column, kF32, 1}, samples);
  }
};

// A block transposes a square of complex values through shared memory. A lane has one value, not a pack: with an odd
// number of bins, most rows are not aligned.
BT_CONST int kTransposeSide = 32;

BT_FN i64 transpose_blocks(BT_CONSTANT TransposeSpectraParams& p) {
  return p.piece.rows * ceil_div(p.bins, kTransposeSide) * ceil_div(p.piece.frames, kTransposeSide);
}

template <bool kToSpectrogram>
struct TransposeSpectra {
  typedef TransposeSpectraParams Params;
  BT_CONST int kThreads = 256, kSweep = kThreads / (2 * kTransposeSide);
  struct Shared {
    float square[kTransposeSide]
                [2 * kTransposeSide + 2];  // [bin][frame, part], padded so that neither side has bank conflicts
  };

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* from,
                        BT_GLOBAL void* to) {
    i64 row = at.block;
    const i64 first_frame = pop_index(row, ceil_div(p.piece.frames, kTransposeSide)) * kTransposeSide;
    const i64 first_bin = pop_index(row, ceil_div(p.bins, kTransposeSide)) * kTransposeSide;
    const int part = at.rank & 1, inner = at.rank / 2 % kTransposeSide;
    BT_UNROLL
    for (int writes = 0; writes < 2; ++writes) {
      const bool spectrogram = kToSpectrogram == (writes == 1);
      const DType dtype = spectrogram ? p.z.dtype : kF32;
      const bool along_frames = spectrogram && p.z.stride[1] != 2;
      BT_UNROLL
      for (int sweep = 0; sweep < kTransposeSide; sweep += kSweep) {
        const int outer = sweep + at.rank / (2 * kTransposeSide);
        const int b = along_frames ? outer : inner, f = along_frames ? inner : outer;
        const i64 bin = first_bin + b, frame = first_frame + f;
        const bool exists = bin < p.bins && frame < p.piece.frames;
        const i64 index = spectrogram ? offset(p.z, row, bin, frame) + part * p.z.step
                                      : ((row * p.piece.frames + frame) * p.bins + bin) * 2 + part;
        if (writes) {
          const float value = shared.square[b][2 * f + part];
          store_one(to, dtype, index, bin != 0 && bin != p.last_real ? value : part ? 0.0f : value * p.edge, exists);
        } else {
          shared.square[b][2 * f + part] = load_one(from, dtype, index, exists);
        }
      }
      if (!writes) barrier();
    }
  }
};

// A thread has a sample, and adds its frames in order.
struct OverlapAdd {
  typedef OverlapParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = 256;

  static BT_FN void run(Place at, BT_SHARED Shared&, BT_CONSTANT Params& p, BT_GLOBAL const float* frames,
                        BT_GLOBAL const float* window, BT_GLOBAL const float* gains, BT_GLOBAL void* y) {
    i64 row = at.block * kThreads + at.rank;
    const i64 t = pop_index(row, p.count), n = p.framing.n_fft, pitch = p.envelope ? 0 : n;
    if (row >= p.piece.rows) return;
    const Covering cover = covering(p.framing, t, t);
    float sum = 0.0f;
    for (i64 f = cover.begin; f < min(cover.end, i64(p.piece.frames)); ++f) {
      const i64 i = t + p.framing.pad - f * p.framing.hop;
      sum += window[i] * frames[(row * p.piece.frames + f) * pitch + i];
    }
    if (p.envelope) sum = sum <= kMinEnvelope ? 0.0f : 1.0f / sum;
    store_one(y, p.y.dtype, offset(p.y, row) + t, p.gained ? sum * gains[t] : sum);
  }
};

BT_KERNEL(CutFrames)
BT_KERNEL(TransposeSpectra<false>)
BT_KERNEL(TransposeSpectra<true>)
BT_KERNEL(OverlapAdd)

}  // namespace gpu
}  // namespace bt
