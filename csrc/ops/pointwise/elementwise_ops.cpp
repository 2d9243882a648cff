#include <cmath>

#include "host/basic_pointwise.h"
#include "host/layout.h"
#include "host/library.h"
#include "host/pointwise.h"
#include "ops/pointwise/elementwise_pointwise.h"

namespace bt {
namespace {

using Bound = std::optional<double>;

constexpr const char* kFunctionNames[] = {"log", "exp", "round", "sin", "cos", "rsqrt", "clamp"};

template <Function kFunction>
Tensor unary(const Tensor& x) {
  const Check check(kFunctionNames[kFunction], "x", x);
  const Tensor y = allocate_following(x);
  if (!check.fake()) pointwise<Elementwise<kFunction>>(check, y.sizes(), {y}, {x});
  return y;
}

Tensor scale_into(const Check& check, const Tensor& y, const Tensor& x, double factor) {
  if (!check.fake()) pointwise<Scale>(check, y.sizes(), {y}, {x}, {.scalar = {factor}});
  return y;
}

Tensor scale(const Tensor& x, double factor) {
  const Check check("scale", "x", x);
  return scale_into(check, allocate_following(x), x, factor);
}

void scale_(const Tensor& x, double factor) {
  const Check check("scale_", "x", x);
  check.writable("x", x);
  scale_into(check, x, x, factor);
}

// As in torch, a NaN bound gives NaN everywhere, and of bounds that cross, the upper one holds.
Tensor clamp_into(const Check& check, const Tensor& y, const Tensor& x, Bound min, Bound max) {
  check.that(min || max, "min", "or max must be given, got None for both");
  const double low = min.value_or(-INFINITY), high = max.value_or(INFINITY);
  if (std::isnan(low) || std::isnan(high)) return scale_into(check, y, x, NAN);
  if (!check.fake()) pointwise<Clamp>(check, y.sizes(), {y}, {x}, {.scalar = {bt::min(low, high), high}});
  return y;
}

Tensor clamp(const Tensor& x, Bound min, Bound max) {
  const Check check("clamp", "x", x);
  return clamp_into(check, allocate_following(x), x, min, max);
}

void clamp_(const Tensor& x, Bound min, Bound max) {
  const Check check("clamp_", "x", x);
  check.writable("x", x);
  clamp_into(check, x, x, min, max);
}

Tensor axpby(const Tensor& x, const Tensor& y, double a, double b) {
  const Check check("axpby", "x", x);
  check.floating("y", y);
  const Tensor out =
      allocate_following(x, check.broadcast("x", x.sym_sizes(), "y", y.sym_sizes()), x.scalar_type(), {&x, &y});
  if (!check.fake()) pointwise<Axpby>(check, out.sizes(), {out}, {x, y}, {.scalar = {a, b}});
  return out;
}

Tensor cast(const Tensor& x, at::ScalarType dtype) {
  const Check check("cast", "x", x, Check::NoActivations{});
  check.real_dtype("x", x.scalar_type());
  check.real_dtype("dtype", dtype);
  const Tensor y = allocate_following(x, dtype);
  if (!check.fake()) {
    const auto run = x.is_floating_point() ? pointwise<Move> : pointwise<IntegerMove>;
    run(check, y.sizes(), {y}, {x}, {.computes_as = x.scalar_type()});
  }
  return y;
}

Tensor threshold_u8(const Tensor& x, double threshold) {
  const Check check("threshold_u8", "x", x);
  const Tensor y = allocate_following(x, at::kByte);
  if (!check.fake()) {
    pointwise<Threshold>(check, y.sizes(), {y}, {x},
                         {.scalar = {round_for_comparison(threshold, x)}, .computes_as = x.scalar_type()});
  }
  return y;
}

Tensor elementwise_backward(const Tensor& grad, const Tensor& x, std::string_view function, int64_t order, Bound min,
                            Bound max) {
  const Check check("_elementwise_backward", "x", x);
  check.same_dtype_and_shape("grad", grad, x);
  const int kind =
      std::find(std::begin(kFunctionNames), std::end(kFunctionNames), function) - std::begin(kFunctionNames);
  check.that(kind == kSin || kind == kCos || kind == kRsqrt || kind == kClamp, "function",
             "must be sin, cos, rsqrt or clamp, got '", function, "'");
  check.that(order == 1 || order == 2, "order", "must be 1 or 2, got ", order);
  const Tensor out = allocate_following(x);
  if (!check.fake()) {
    pointwise<ElementwiseBackward>(
        check, x.sizes(), {out}, {grad, x},
        {.scalar = {round_for_comparison(min.value_or(-INFINITY), x), round_for_comparison(max.value_or(INFINITY), x)},
         .mode = {kind, int(order)}});
  }
  return out;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  const std::vector tags = {at::Tag::pointwise};
  define(m, "log(Tensor x) -> Tensor", unary<kLog>, tags);
  define(m, "exp(Tensor x) -> Tensor", unary<kExp>, tags);
  define(m, "round(Tensor x) -> Tensor", unary<kRound>, tags);
  define(m, "sin(Tensor x) -> Tensor", unary<kSin>, tags);
  define(m, "cos(Tensor x) -> Tensor", unary<kCos>, tags);
  define(m, "rsqrt(Tensor x) -> Tensor", unary<kRsqrt>, tags);
  define(m, "scale(Tensor x, float factor) -> Tensor", scale, tags);
  define(m, "scale_(Tensor(a!) x, float factor) -> ()", scale_, tags);
  define(m, "clamp(Tensor x, float? min=None, float? max=None) -> Tensor", clamp, tags);
  define(m, "clamp_(Tensor(a!) x, float? min=None, float? max=None) -> ()", clamp_, tags);
  define(m, "axpby(Tensor x, Tensor y, float a, float b) -> Tensor", axpby, tags);
  define(m, "cast(Tensor x, ScalarType dtype) -> Tensor", cast, tags);
  define(m, "threshold_u8(Tensor x, float threshold) -> Tensor", threshold_u8, tags);
  define(m,
         "_elementwise_backward(Tensor grad, Tensor x, str function, int order, float? min=None, float? max=None) -> "
         "Tensor",
         elementwise_backward, tags);
}

}  // namespace bt
