#include <cmath>
#include <numbers>

#include "host/library.h"
#include "ops/random/draw_gpu.h"

namespace bt {
namespace {

using OptionalType = std::optional<at::ScalarType>;

// The value of the dtype that is nearest the bound without passing it: at or above it if `inward` is 1, and at or below
// it if that is -1.
float within(double bound, at::ScalarType dtype, int inward) {
  const auto step = [&]<typename T, typename Bits>(T value, Bits) {
    if ((double(value) - bound) * inward >= 0 || double(value) == bound) return float(value);
    if (value == 0) return inward * float(__builtin_bit_cast(T, Bits(1)));
    return float(__builtin_bit_cast(T, Bits(__builtin_bit_cast(Bits, value) + (value > 0 ? inward : -inward))));
  };
  if (dtype == at::kHalf) return step(at::Half(float(bound)), u16{});
  return dtype == at::kBFloat16 ? step(at::BFloat16(float(bound)), u16{}) : step(float(bound), u32{});
}

DrawParams uniform(double low, double high, double maximum, at::ScalarType dtype) {
  DrawParams p = {};
  p.distribution = kUniform;
  p.offset = low < high ? float(low / (low - high)) : 0;
  p.factor = float(high - low);
  p.low = within(low, dtype, 1);
  p.high = within(maximum, dtype, -1);
  return p;
}

// The logarithm of the standard normal distribution's mass beyond z.
double log_tail(double z) {
  if (z < 30) return std::log(std::erfc(z / std::numbers::sqrt2) / 2);
  const double r = 1 / (z * z);
  return -z * z / 2 - std::log(z * std::sqrt(2 * std::numbers::pi)) + std::log1p(r * (-1 + r * (3 - 15 * r)));
}

DrawParams normal(double low, double high, at::ScalarType dtype) {
  DrawParams p = {};
  p.distribution = kNormal;
  p.low = within(low, dtype, 1);
  p.high = within(high, dtype, -1);
  if (low < 0 && high > 0) {
    p.below = float(std::exp(log_tail(-low)));
    p.above = float(std::exp(log_tail(high)));
    p.mass = float((std::erf(high / std::numbers::sqrt2) - std::erf(low / std::numbers::sqrt2)) / 2);
    return p;
  }
  // On one side of 0, the tail beyond the nearer bound is the unit, and the other side's never counts.
  const double near = log_tail(low >= 0 ? low : -high), far = log_tail(low >= 0 ? high : -low);
  p.depth = float(-2 * near);
  p.mass = float(-std::expm1(far - near));
  p.below = 2;
  p.above = float(std::exp(far - near));
  if (low < 0) std::swap(p.below, p.above);
  return p;
}

void fill(const Check& check, DrawParams p, const Tensor& rng, const Tensor& out) {
  p.count = out.numel();
  p.rng_step = rng.stride(0);
  p.out = {{}, 1, element_type(out.scalar_type()), misalignment(out) == 0};
  if (check.on_cpu()) {
    cpu::launch(cpu::draw, p, rng, out);
  } else {
    gpu::launch<gpu::Draw>(gpu::flat_blocks(1, p.count), p, rng, out);
  }
}

// A checked call that makes a tensor.
struct Call {
  Call(const char* op, const Tensor& rng, c10::SymIntArrayRef size, OptionalType wanted, bool of_integers_too = false)
      : check(op, "rng", rng, Check::NoActivations{}), rng(rng), size(size), dtype(wanted.value_or(at::kFloat)) {
    check.rng(rng);
    for (const SymInt& length : size) check.that(length.sym_ge(0), "size", "must not be negative, got ", size);
    if (of_integers_too && !at::isFloatingType(dtype)) {
      check.real_dtype("dtype", dtype);
    } else {
      check.float32_or_half("dtype", dtype);
    }
  }

  Tensor draw(const DrawParams& p) const {
    const Tensor out = allocate(rng, size, dtype);
    if (!check.fake()) fill(check, p, rng, out);
    return out;
  }

  const Check check;
  const Tensor& rng;
  const c10::SymIntArrayRef size;
  const at::ScalarType dtype;
};

Tensor rand_uniform(const Tensor& rng, c10::SymIntArrayRef size, OptionalType dtype) {
  const Call call("rand_uniform", rng, size, dtype);
  return call.draw(uniform(0, 1, 1 - 0x1p-24, call.dtype));
}

Tensor randn(const Tensor& rng, c10::SymIntArrayRef size, OptionalType dtype) {
  const Call call("randn", rng, size, dtype);
  return call.draw(normal(-INFINITY, INFINITY, call.dtype));
}

Tensor rand_bernoulli(const Tensor& rng, c10::SymIntArrayRef size, double p, OptionalType dtype) {
  const Call call("rand_bernoulli", rng, size, dtype, true);
  call.check.probability("p", p);
  DrawParams params = {};
  params.distribution = kBernoulli;
  params.offset = within(p, at::kFloat, 1);
  return call.draw(params);
}

Tensor randn_truncated(const Tensor& rng, c10::SymIntArrayRef size, double low, double high, OptionalType dtype) {
  constexpr double kFarthest = 1e4;  // to which the quantile is fitted
  const Call call("randn_truncated", rng, size, dtype);
  call.check.that(low <= kFarthest, "low", "must be at most ", kFarthest, ", got ", low);
  call.check.that(high >= -kFarthest, "high", "must be at least ", -kFarthest, ", got ", high);
  call.check.that(low < high, "high", "must be above low, which is ", low, ", got ", high);
  const DrawParams p = normal(low, high, call.dtype);
  call.check.that(p.low <= p.high, "dtype", "must have a value from ", low, " to ", high, ", got ", call.dtype);
  return call.draw(p);
}

void xavier_init(const Tensor& weight, const Tensor& rng, double gain) {
  const Check check("xavier_init", "weight", weight);
  check.float32_or_half("weight", weight.scalar_type());
  check.that(weight.dim() >= 2, "weight", "must be [out, in, ...], got shape ", weight.sym_sizes());
  check.writable("weight", weight);
  check.rng(rng);
  check.no_overlap("weight", weight, "rng", rng);
  check.at_least("gain", gain, 0);
  if (check.fake() || weight.numel() == 0) return;
  const double bound = gain * std::sqrt(6 / double(weight.numel() / weight.size(0) + weight.numel() / weight.size(1)));
  const Tensor dense = weight.is_contiguous() ? weight : allocate(weight);
  fill(check, uniform(-bound, bound, bound, weight.scalar_type()), rng, dense);
  if (!dense.is_same(weight)) weight.copy_(dense);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  define(m, "rand_uniform(Tensor rng, SymInt[] size, ScalarType? dtype=None) -> Tensor", rand_uniform);
  define(m, "randn(Tensor rng, SymInt[] size, ScalarType? dtype=None) -> Tensor", randn);
  define(m, "rand_bernoulli(Tensor rng, SymInt[] size, float p, ScalarType? dtype=None) -> Tensor", rand_bernoulli);
  define(m,
         "randn_truncated(Tensor rng, SymInt[] size, float low=-2., float high=2., ScalarType? dtype=None) -> Tensor",
         randn_truncated);
  define(m, "xavier_init(Tensor(a!) weight, Tensor rng, float gain=1.) -> ()", xavier_init);
}

}  // namespace bt
