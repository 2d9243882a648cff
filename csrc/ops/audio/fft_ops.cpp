// The transforms are ATen's. Half types are widened, because its half transforms take only some lengths.
#include <ATen/ops/fft_fft.h>
#include <ATen/ops/fft_ifft.h>
#include <ATen/ops/fft_irfft.h>
#include <ATen/ops/fft_rfft.h>

#include "host/library.h"
#include "ops/audio/complex_tensors.h"

namespace bt {
namespace {

void check_norm(const Check& check, std::string_view norm) {
  check.that(norm == "backward" || norm == "forward" || norm == "ortho", "norm",
             "must be backward, forward or ortho, got '", norm, "'");
}

void check_spectrum(const Check& check, const Tensor& z) {
  check_pairs(check, "z", z, 2, "[..., n, 2]");
  check.that(z.sym_size(-2).sym_gt(0), "z", "must have at least one point to transform, got shape ", z.sym_sizes());
}

Tensor rounded(const Tensor& result, const Tensor& like) { return result.to(like.scalar_type()).contiguous(); }

template <bool kInverse>
Tensor transform(const Tensor& z, std::string_view norm) {
  const Check check(kInverse ? "ifft" : "fft", "z", z);
  check_spectrum(check, z);
  check_norm(check, norm);
  if (check.fake() || z.numel() == 0) return allocate(z);
  const Untracked untracked;
  const Tensor in = as_complex(z);
  return rounded(as_pairs(kInverse ? at::fft_ifft(in, {}, -1, norm) : at::fft_fft(in, {}, -1, norm)), z);
}

Tensor rfft(const Tensor& x, std::string_view norm) {
  const Check check("rfft", "x", x);
  check.has_last_dim("x", x);
  check.that(x.sym_size(-1).sym_gt(0), "x", "must have at least one point to transform, got shape ", x.sym_sizes());
  check_norm(check, norm);
  if (check.fake() || x.numel() == 0) {
    Shape shape = with_last(x, x.sym_size(-1) / 2 + 1);
    shape.push_back(2);
    return allocate(x, shape);
  }
  const Untracked untracked;
  return rounded(as_pairs(at::fft_rfft(widened(x), {}, -1, norm)), x);
}

// The first bin and an even transform's last are real. A CPU's library ignores their imaginary parts, as torch.fft
// says that it will; cuFFT leaves the result undefined unless they are 0.
Tensor with_real_edges(const Tensor& z, i64 length) {
  const Tensor copy = allocate(z, z.sym_sizes(), arithmetic_type(z)).copy_(z);
  const i64 last = length % 2 ? 0 : length / 2;
  copy.slice(-2, 0, last + 1, max<i64>(last, 1)).select(-1, 1).zero_();
  return copy;
}

Tensor irfft(const Tensor& z, SymInt length, std::string_view norm) {
  const Check check("irfft", "z", z);
  check_spectrum(check, z);
  check.that(length.sym_gt(0), "length", "must be at least 1, got ", length);
  check_norm(check, norm);
  if (check.fake() || z.numel() == 0) {
    Shape shape = leading_shape(z);
    shape.back() = length;
    return allocate(z, shape);
  }
  const Untracked untracked;
  const i64 n = length.expect_int();
  return rounded(at::fft_irfft(as_complex(check.on_cpu() ? z : with_real_edges(z, n)), n, -1, norm), z);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  define(m, "fft(Tensor z, str norm='backward') -> Tensor", transform<false>);
  define(m, "ifft(Tensor z, str norm='backward') -> Tensor", transform<true>);
  define(m, "rfft(Tensor x, str norm='backward') -> Tensor", rfft);
  define(m, "irfft(Tensor z, SymInt length, str norm='backward') -> Tensor", irfft);
}

}  // namespace bt
