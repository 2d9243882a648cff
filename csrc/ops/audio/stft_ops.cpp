#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/scalar_tensor.h>

#include <cmath>

#include "host/library.h"
#include "ops/audio/complex_tensors.h"
#include "ops/audio/short_time.h"

namespace bt {
namespace {

Framing check_framing(const Check& check, const Tensor& window, i64 n_fft, i64 hop, bool center) {
  for (const auto& [name, size] : {std::pair{"n_fft", n_fft}, std::pair{"hop_length", hop}})
    check.that(size >= 1 && size <= 1 << 30, name, "must be from 1 to 2^30, got ", size);
  check.floating("window", window);
  check.rank("window", window, 1, "[W]");
  const SymInt width = window.sym_size(0);
  check.that(holds(width.sym_ge(1)) && holds(width.sym_le(n_fft)), "window",
             "must have from 1 to n_fft samples, which is ", n_fft, ", got ", width);
  return {n_fft, hop, center ? n_fft / 2 : 0};
}

void check_spectrogram(const Check& check, const char* name, const Tensor& z, const Framing& framing) {
  check_pairs(check, name, z, 3, "[..., bins, frames, 2]");
  check.that(z.sym_size(-3).sym_eq(framing.n_fft / 2 + 1), name, "must have n_fft / 2 + 1 bins, which is ",
             framing.n_fft / 2 + 1, ", got shape ", z.sym_sizes());
  check.that(z.sym_size(-2).sym_gt(0), name, "must have at least one frame, got shape ", z.sym_sizes());
}

SymInt frame_count(const Check& check, const char* name, const SymInt& length, const Framing& framing) {
  if (framing.pad > 0) {
    check.that(length.sym_gt(framing.pad), name, "must have more than n_fft / 2 samples to reflect, which is ",
               framing.pad, ", got ", length);
  } else {
    check.that(length.sym_ge(framing.n_fft), name, "must have at least n_fft samples, which is ", framing.n_fft,
               ", got ", length);
  }
  return (length + (2 * framing.pad - framing.n_fft)) / framing.hop + 1;
}

Tensor allocate_spectrogram(const Tensor& x, const Framing& framing, const SymInt& frames) {
  Shape shape = with_last(x, framing.n_fft / 2 + 1);
  shape.append({frames, 2});
  return allocate(x, shape);
}

Tensor allocate_signal(const Tensor& z, const SymInt& length, at::ScalarType dtype) {
  Shape shape(z.sym_sizes().begin(), z.sym_sizes().end() - 2);
  shape.back() = length;
  return allocate(z, shape, dtype);
}

// As the kernels take it: in the middle of n_fft samples, aligned, and carrying the transform's scale.
Tensor prepared(const Tensor& window, const Framing& framing, double scale = 1) {
  Tensor wide = widened(window);
  const i64 padding = framing.n_fft - window.size(0);
  if (padding > 0) wide = at::constant_pad_nd(wide, {padding / 2, padding - padding / 2});
  return scale != 1 || misalignment(wide) != 0 ? wide.mul(at::scalar_tensor(scale, wide.scalar_type())) : wide;
}

double forward_scale(i64 n_fft, bool normalized) { return normalized ? 1 / std::sqrt(double(n_fft)) : 1; }
double inverse_scale(i64 n_fft, bool normalized) { return 1 / (normalized ? std::sqrt(double(n_fft)) : n_fft); }

Tensor stft(const Tensor& x, const Tensor& window, int64_t n_fft, int64_t hop, bool center, bool normalized) {
  const Check check("stft", "x", x);
  check.has_last_dim("x", x);
  const Framing framing = check_framing(check, window, n_fft, hop, center);
  const Tensor z = allocate_spectrogram(x, framing, frame_count(check, "x", x.sym_size(-1), framing));
  if (check.fake() || z.numel() == 0) return z;
  const Untracked untracked;
  analyse(check, framing, x, prepared(window, framing, forward_scale(n_fft, normalized)), true, 1, z);
  return z;
}

Tensor istft(const Tensor& z, const Tensor& window, int64_t n_fft, int64_t hop, bool center, bool normalized,
             std::optional<SymInt> length) {
  const Check check("istft", "z", z);
  const Framing framing = check_framing(check, window, n_fft, hop, center);
  check_spectrogram(check, "z", z, framing);
  if (length) check.that(length->sym_ge(0), "length", "must not be negative, got ", *length);
  const SymInt spanned = (z.sym_size(-2) - 1) * hop + (n_fft - 2 * framing.pad);
  const Tensor y = allocate_signal(z, length.value_or(spanned), z.scalar_type());
  if (check.fake() || y.numel() == 0) return y;
  const Untracked untracked;
  const Tensor gains = envelope_gains(check, framing, prepared(window, framing), z.size(-2), y.size(-1));
  synthesise(check, framing, z, prepared(window, framing, inverse_scale(n_fft, normalized)), 1, gains, y);
  return y;
}

// An inverse real transform counts each bin twice, but for the real ones. So this halves the window and doubles those,
// and istft's adjoint does the reverse.
Tensor stft_backward(const Tensor& grad, const Tensor& window, int64_t n_fft, int64_t hop, bool center, bool normalized,
                     SymInt length) {
  const Check check("_stft_backward", "grad", grad);
  const Framing framing = check_framing(check, window, n_fft, hop, center);
  check_spectrogram(check, "grad", grad, framing);
  const SymInt frames = frame_count(check, "length", length, framing);
  check.that(grad.sym_size(-2).sym_eq(frames), "grad", "must have ", frames, " frames, got shape ", grad.sym_sizes());
  const Tensor grad_x = allocate_signal(grad, length, grad.scalar_type());
  if (check.fake() || grad_x.numel() == 0) return grad_x;

  const Untracked untracked;
  const i64 pad = framing.pad, size = grad_x.size(-1);
  const Tensor padded = pad > 0 ? allocate_signal(grad, size + 2 * pad, arithmetic_type(grad)) : grad_x;
  synthesise(check, {n_fft, hop, 0}, grad, prepared(window, framing, forward_scale(n_fft, normalized) / 2), 2, {},
             padded);
  if (pad == 0) return grad_x;
  // What the reflections got goes back to the samples that they came from.
  padded.narrow(-1, pad + 1, pad).add_(padded.narrow(-1, 0, pad).flip(-1));
  padded.narrow(-1, size - 1, pad).add_(padded.narrow(-1, size + pad, pad).flip(-1));
  return grad_x.copy_(padded.narrow(-1, pad, size));
}

Tensor istft_backward(const Tensor& grad, const Tensor& window, int64_t n_fft, int64_t hop, bool center,
                      bool normalized, SymInt frames) {
  const Check check("_istft_backward", "grad", grad);
  check.has_last_dim("grad", grad);
  const Framing framing = check_framing(check, window, n_fft, hop, center);
  check.that(frames.sym_gt(0), "frames", "must be at least 1, got ", frames);
  const Tensor grad_z = allocate_spectrogram(grad, framing, frames);
  if (check.fake() || grad.numel() == 0) return check.fake() ? grad_z : grad_z.zero_();

  const Untracked untracked;
  const Tensor gains = envelope_gains(check, framing, prepared(window, framing), grad_z.size(-2), grad.size(-1));
  analyse(check, framing, grad.mul(gains), prepared(window, framing, 2 * inverse_scale(n_fft, normalized)), false, 0.5f,
          grad_z);
  return grad_z;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  define(m,
         "stft(Tensor x, Tensor window, int n_fft, int hop_length, bool center=True, bool normalized=False) -> Tensor",
         stft);
  define(m,
         "istft(Tensor z, Tensor window, int n_fft, int hop_length, bool center=True, bool normalized=False, "
         "SymInt? length=None) -> Tensor",
         istft);
  define(m,
         "_stft_backward(Tensor grad, Tensor window, int n_fft, int hop_length, bool center, bool normalized, "
         "SymInt length) -> Tensor",
         stft_backward);
  define(m,
         "_istft_backward(Tensor grad, Tensor window, int n_fft, int hop_length, bool center, bool normalized, "
         "SymInt frames) -> Tensor",
         istft_backward);
}

}  // namespace bt
