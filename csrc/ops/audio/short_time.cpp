// A GPU takes each step for all frames at once. A CPU's threads each take a piece through every step, ATen's
// transform included, so that frames and their spectra never leave the cache.
#include "ops/audio/short_time.h"

#include <ATen/ops/fft_irfft.h>
#include <ATen/ops/fft_rfft.h>

#include "cpu/threads.h"
#include "ops/audio/complex_tensors.h"
#include "ops/audio/frames_gpu.h"

namespace bt {
namespace {

// A piece's size, as frames times n_fft. ATen plans its FFT anew for each call, which a smaller piece would not repay.
constexpr i64 kPieceSamples = 65536, kMinFrames = 16;

// Pieces are made smaller where that gives each thread the same share. No sum depends on where they are cut.
i64 frames_per_piece(const Framing& framing, const TensorOperand& z) {
  const i64 frames = z.tensor.size(0) * z.tensor.size(2), maximum = max(kMinFrames, kPieceSamples / framing.n_fft);
  return max(ceil_div(frames, round_up(ceil_div(frames, maximum), cpu::thread_count())), maximum / 4);
}

// Calls body(row, rows, first, count) for even pieces of a [rows, width] grid. A CPU's have about `maximum` cells.
template <typename Body>
void for_pieces(const Check& check, i64 rows, i64 width, i64 maximum, Body body) {
  if (!check.on_cpu()) return body(0, rows, 0, width);
  const i64 across = ceil_div(width, maximum), down = ceil_div(rows, max<i64>(maximum / width, 1));
  const i64 span = ceil_div(width, across), height = ceil_div(rows, down);
  cpu::parallel_tasks(across * down, cpu::kGrain, [&](i64 task) {
    const Untracked untracked;
    const i64 row = task / across * height, first = task % across * span;
    if (row < rows && first < width) body(row, min(height, rows - row), first, min(span, width - first));
  });
}

TensorOperand as_spectrograms(const Tensor& z) {
  const Tensor flat = z.dim() == 4 ? z : z.reshape({-1, z.size(-3), z.size(-2), 2});
  return {flat, describe(flat)};
}

TransposeSpectraParams transpose_params(const Framing& framing, const FramePiece& piece, const TensorOperand& z,
                                        float edge) {
  const i64 half = framing.n_fft / 2;
  return {piece, half + 1, framing.n_fft % 2 ? 0 : half, z.operand, edge};
}

void overlap(const Check& check, const OverlapParams& p, const Tensor& frames, const Tensor& window,
             const Tensor& gains, const Tensor& y) {
  if (check.on_cpu()) return cpu::launch(cpu::overlap_add, p, frames, window, gains, y);
  gpu::launch<gpu::OverlapAdd>(ceil_div(p.piece.rows * p.count, gpu::OverlapAdd::kThreads), p, frames, window, gains,
                               y);
}

}  // namespace

void analyse(const Check& check, const Framing& framing, const Tensor& x, const Tensor& window, bool reflect,
             float edge, const Tensor& z) {
  const TensorOperand signals = as_rows(x), out = as_spectrograms(z);
  for_pieces(
      check, row_count(x), z.size(-2), frames_per_piece(framing, out), [&](i64 row, i64 rows, i64 first, i64 count) {
        const FramePiece piece = {row, rows, first, count};
        const Tensor frames = allocate(window, {rows * count, framing.n_fft});
        const CutParams cut = {framing, piece, x.size(-1), signals.operand, reflect};
        const TransposeSpectraParams transposition = transpose_params(framing, piece, out, edge);
        if (check.on_cpu()) {
          cpu::launch(cpu::cut_frames, cut, signals, window, frames);
          cpu::launch(cpu::put_spectra, transposition, as_pairs(at::fft_rfft(frames)), out);
        } else {
          gpu::launch<gpu::CutFrames>(gpu::flat_blocks(rows * count, framing.n_fft), cut, signals, window, frames);
          gpu::launch<gpu::TransposeSpectra<true>>(gpu::transpose_blocks(transposition), transposition,
                                                   as_pairs(at::fft_rfft(frames)), out);
        }
      });
}

void synthesise(const Check& check, const Framing& framing, const Tensor& z, const Tensor& window, float edge,
                const Tensor& gains, const Tensor& y) {
  const TensorOperand in = as_spectrograms(z), out = as_rows(y);
  // A piece is a stretch of samples, so a frame that straddles two is transformed twice.
  const i64 maximum = max(frames_per_piece(framing, in), 4 * (framing.n_fft / framing.hop)) * framing.hop;
  for_pieces(check, row_count(y), y.size(-1), maximum, [&](i64 row, i64 rows, i64 first, i64 count) {
    const Covering cover = covering(framing, first, first + count - 1);
    const FramePiece piece = {row, rows, cover.begin, max<i64>(min(cover.end, z.size(-2)) - cover.begin, 0)};
    Tensor frames;
    if (piece.frames > 0) {
      const TransposeSpectraParams transposition = transpose_params(framing, piece, in, edge);
      const Tensor spectra = allocate(window, {rows * piece.frames, transposition.bins, 2});
      if (check.on_cpu()) {
        cpu::launch(cpu::get_spectra, transposition, in, spectra);
      } else {
        gpu::launch<gpu::TransposeSpectra<false>>(gpu::transpose_blocks(transposition), transposition, in, spectra);
      }
      frames = at::fft_irfft(at::view_as_complex(spectra), framing.n_fft, -1, "forward").contiguous();
    }
    overlap(check, {framing, piece, first, count, out.operand, gains.defined(), false}, frames, window, gains, y);
  });
}

Tensor envelope_gains(const Check& check, const Framing& framing, const Tensor& window, i64 frames, i64 length) {
  const Tensor gains = allocate(window, {length});
  for_pieces(check, 1, length, kPieceSamples / 2, [&](i64, i64, i64 first, i64 count) {
    overlap(check, {framing, {0, 1, 0, frames}, first, count, describe(gains), false, true}, window, window, {}, gains);
  });
  return gains;
}

}  // namespace bt
