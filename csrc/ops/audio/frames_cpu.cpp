// Memory-bound: no AVX-512 build.
#include "ops/audio/frames.h"

#include "common/convert.h"
#include "cpu/block.h"
#include "cpu/lanes.h"

namespace bt::cpu::BT_ISA {
namespace {

template <typename T, typename A>
void cut_frame(const CutParams& p, const T* x, i64 start, const A* window, A* frame) {
  const i64 n = p.framing.n_fft, length = p.length;
  const i64 begin = min(n, max<i64>(-start, 0)), end = max(begin, min(n, length - start));
  for_lanes<A>(end - begin, [=](i64 i, auto count) BT_INLINE {
    store(frame + begin + i, load(window + begin + i, count) * load(x + start + begin + i, count), count);
  });
  const auto pad = [&](i64 from, i64 to) BT_INLINE {
    for (i64 i = from; i < to; ++i)
      frame[i] = p.reflect ? window[i] * from_storage(A(), x[reflected(start + i, length)]) : A(0);
  };
  pad(0, begin);
  pad(end, n);
}

// A pair of floats moves as one double.
constexpr int kSquare = kLanes<float> / 2;

template <typename From, typename To>
BT_FN void transpose_square(const From* from, i64 from_stride, To* to, i64 to_stride) {
  Vec<double> square[kSquare];
  BT_UNROLLED
  for (int i = 0; i < kSquare; ++i) square[i] = at::vec::cast<double>(load(from + i * from_stride));
  transpose(square);
  BT_UNROLLED
  for (int i = 0; i < kSquare; ++i) store(to + i * to_stride, at::vec::cast<float>(square[i]));
}

// Calls body(bin, frame) with the corner of each square, if the spectrogram's rows are dense and hold one. The last
// squares overlap their neighbours. The rows are short runs far apart, which the processor would not fetch ahead.
template <typename T, typename Body>
BT_FN bool for_squares(const TransposeSpectraParams& p, const T* z, Body&& body) {
  const i64 bins = p.bins, frames = p.piece.frames, stride = p.z.stride[1];
  if (p.z.step != 1 || p.z.stride[2] != 2 || bins < kSquare || frames < kSquare) return false;
  for (i64 bin = 0; bin < bins; bin += kSquare) {
    for (i64 frame = 0; frame < frames; frame += kSquare) {
      BT_UNROLLED
      for (int i = 0; i < kSquare; ++i) __builtin_prefetch(z + (bin + 2 * kSquare + i) * stride + 2 * frame);
      body(min(bin, bins - kSquare), min(frame, frames - kSquare));
    }
  }
  return true;
}

template <typename T, typename A>
void put_row(const TransposeSpectraParams& p, const A* spectra, T* z) {
  const i64 pitch = 2 * p.bins, stride = p.z.stride[1];
  bool done = false;
  if constexpr (std::is_same_v<A, float>) {
    done = for_squares(p, z, [=](i64 bin, i64 frame) BT_INLINE {
      transpose_square(spectra + frame * pitch + 2 * bin, pitch, z + bin * stride + 2 * frame, stride);
    });
  }
  for (i64 bin = 0; bin < p.bins; ++bin) {
    const bool real = bin == 0 || bin == p.last_real;
    for (i64 frame = 0; frame < p.piece.frames && (real || !done); ++frame) {
      const A* from = spectra + frame * pitch + 2 * bin;
      z[bin * stride + 2 * frame] = to_storage(T(), real ? from[0] * A(p.edge) : from[0]);
      z[bin * stride + 2 * frame + 1] = to_storage(T(), real ? A(0) : from[1]);
    }
  }
}

template <typename T, typename A>
void get_row(const TransposeSpectraParams& p, const T* z, A* spectra) {
  const i64 pitch = 2 * p.bins, stride = p.z.stride[1], spacing = p.z.stride[2];
  bool done = false;
  if constexpr (std::is_same_v<A, float>) {
    done = for_squares(p, z, [=](i64 bin, i64 frame) BT_INLINE {
      transpose_square(z + bin * stride + 2 * frame, stride, spectra + frame * pitch + 2 * bin, pitch);
    });
  }
  for (i64 frame = 0; frame < p.piece.frames; ++frame, z += spacing, spectra += pitch) {
    if (!done && p.z.step == 1 && stride == 2) {  // as torch.stft lays it out
      copy_row(z, p.z.dtype, 1, pitch, spectra, DTypeOf<A>::value, 1);
    } else if (!done) {
      for (i64 i = 0; i < pitch; ++i) spectra[i] = from_storage(A(), z[i / 2 * stride + i % 2 * p.z.step]);
    }
    spectra[0] *= A(p.edge);
    spectra[1] = 0;
    if (p.last_real > 0) {
      spectra[pitch - 2] *= A(p.edge);
      spectra[pitch - 1] = 0;
    }
  }
}

constexpr i64 kStrip = 2048;

template <typename A>
void overlap_strip(const OverlapParams& p, const A* frames, const A* window, const A* gains, i64 first, i64 count,
                   A* __restrict sums) {
  const i64 n = p.framing.n_fft, pitch = p.envelope ? 0 : n;
  const Covering cover = covering(p.framing, first, first + count - 1);
  fill<A>(sums, round_up(count, kLanes<A>), 0);
  for (i64 f = cover.begin; f < min(cover.end, p.piece.frame + p.piece.frames); ++f) {
    const i64 start = f * p.framing.hop - p.framing.pad - first;
    const A* frame = frames + (f - p.piece.frame) * pitch;
    for (i64 i = max<i64>(-start, 0), end = min(n, count - start); i < end; ++i)
      sums[start + i] += window[i] * frame[i];
  }
  if (p.envelope) {
    for (i64 i = 0; i < count; ++i) sums[i] = sums[i] <= A(kMinEnvelope) ? A(0) : 1 / sums[i];
  } else if (p.gained) {
    for (i64 i = 0; i < count; ++i) sums[i] *= gains[first + i];
  }
}

}  // namespace

void cut_frames(const CutParams& p, const void* x, const void* window, void* frames) {
  with_storage_type(p.x.dtype, [&]<typename T>(T) {
    Acc<T>* frame = static_cast<Acc<T>*>(frames);
    for (i64 row = p.piece.row; row < p.piece.row + p.piece.rows; ++row) {
      for (i64 f = p.piece.frame; f < p.piece.frame + p.piece.frames; ++f, frame += p.framing.n_fft) {
        cut_frame(p, static_cast<const T*>(x) + offset(p.x, row), f * p.framing.hop - p.framing.pad,
                  static_cast<const Acc<T>*>(window), frame);
      }
    }
  });
}

void put_spectra(const TransposeSpectraParams& p, const void* spectra, void* z) {
  with_storage_type(p.z.dtype, [&]<typename T>(T) {
    for (i64 i = 0; i < p.piece.rows; ++i) {
      put_row(p, static_cast<const Acc<T>*>(spectra) + i * p.piece.frames * p.bins * 2,
              static_cast<T*>(z) + offset(p.z, p.piece.row + i, 0, p.piece.frame));
    }
  });
}

void get_spectra(const TransposeSpectraParams& p, const void* z, void* spectra) {
  with_storage_type(p.z.dtype, [&]<typename T>(T) {
    for (i64 i = 0; i < p.piece.rows; ++i) {
      get_row(p, static_cast<const T*>(z) + offset(p.z, p.piece.row + i, 0, p.piece.frame),
              static_cast<Acc<T>*>(spectra) + i * p.piece.frames * p.bins * 2);
    }
  });
}

void overlap_add(const OverlapParams& p, const void* frames, const void* window, const void* gains, void* y) {
  with_arithmetic_type(p.y.dtype, [&]<typename A>(A) {
    alignas(64) A sums[kStrip];
    for (i64 i = 0; i < p.piece.rows; ++i) {
      for (i64 first = p.first, end = first + p.count; first < end; first += kStrip) {
        const i64 count = min(kStrip, end - first);
        overlap_strip(p, static_cast<const A*>(frames) + i * p.piece.frames * p.framing.n_fft,
                      static_cast<const A*>(window), static_cast<const A*>(gains), first, count, sums);
        write_row(sums, count, advance(y, p.y.dtype, offset(p.y, p.piece.row + i) + first), p.y.dtype);
      }
    }
  });
}

}  // namespace bt::cpu::BT_ISA
