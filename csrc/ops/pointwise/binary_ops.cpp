#include "host/basic_pointwise.h"
#include "host/layout.h"
#include "host/library.h"
#include "ops/pointwise/binary_operands.h"
#include "ops/pointwise/binary_pointwise.h"

namespace bt {
namespace {

using at::Scalar;

enum Kind { kAdd, kSub, kMul, kDiv };
constexpr const char* kBinaryNames[][2] = {{"add", "add_"}, {"sub", "sub_"}, {"mul", "mul_"}, {"div", "div_"}};

// Every form of every op. The result goes to `written` if that is given, which `self` is for an op in place.
Tensor binary(Kind kind, const Tensor& self, const PointwiseArg& other, const Scalar& alpha, Named written = {}) {
  const bool in_place = written.name && std::string_view(written.name) == "self";
  const Operands operands(kBinaryNames[kind][in_place], {{"self", &self}, {"other", other.tensor}}, written);
  const Check& check = operands.check;
  operands.number("other", other.number);
  operands.number("alpha", alpha);
  const at::ScalarType dtype = operands.promoted({"self", &self}, "other", other, kind == kDiv);
  const bool floating = at::isFloatingType(dtype);
  if (alpha.isBoolean() && dtype != at::kBool)
    check.fail("alpha", "must be a number for a result in ", dtype, ", got ", alpha.toBool() ? "True" : "False");
  if (alpha.isFloatingPoint() && !floating)
    check.fail("alpha", "must be an integer for a result in ", dtype, ", got the float ", alpha.toDouble());
  if (kind == kSub) {
    check.that(self.scalar_type() != at::kBool, "self", "must be a number to subtract from, got bool");
    check.that(other.tensor ? other.tensor->scalar_type() != at::kBool : !other.number.isBoolean(), "other",
               "must be a number to subtract, got bool");
  }
  const Shape shape =
      check.broadcast("self", self.sym_sizes(), "other", (other.tensor ? *other.tensor : self).sym_sizes());

  if (const Tensor* out = written.tensor) {
    check.shape(written.name, *out, shape);
    check.that(at::canCast(dtype, out->scalar_type()), written.name, "must be able to hold a result in ", dtype,
               ", got ", out->scalar_type());
    check.writable(written.name, *out);
    check.no_partial_overlap(written.name, *out, "self", self);
    if (other.tensor) check.no_partial_overlap(written.name, *out, "other", *other.tensor);
  }
  const Tensor y =
      written.tensor ? *written.tensor : allocate_following(operands.like(), shape, dtype, {&self, other.tensor});
  if (check.fake()) return y;

  // Narrow integers are computed in int32 and wrap as they are stored, so they must be stored before they are widened.
  if (!floating && c10::elementSize(dtype) < 4 && y.scalar_type() != dtype) {
    pointwise<IntegerMultiply>(check, y.sizes(), {y}, {binary(kind, self, other, alpha), Scalar(1)},
                               {.computes_as = dtype});
    return y;
  }
  const Scalar factor = dtype == at::kBool ? Scalar(alpha.toBool()) : kind == kSub ? -alpha : alpha;
  const auto run = kind == kDiv   ? pointwise<Divide>
                   : kind == kMul ? (floating ? pointwise<Multiply> : pointwise<IntegerMultiply>)
                                  : (floating ? pointwise<Add> : pointwise<IntegerAdd>);
  run(check, y.sizes(), {y}, {self, other}, {.scalar = {factor}, .computes_as = dtype});
  return y;
}

// The overloads. Alpha is empty, or Scalar for the ops that have that argument.
template <Kind kKind, typename... Alpha>
struct Forms {
  static Scalar or_one(const Alpha&... alpha) { return std::get<0>(std::tuple(alpha..., Scalar(1))); }

  static Tensor tensor(const Tensor& self, const Tensor& other, const Alpha&... alpha) {
    return binary(kKind, self, other, or_one(alpha...));
  }
  static Tensor scalar(const Tensor& self, const Scalar& other, const Alpha&... alpha) {
    return binary(kKind, self, other, or_one(alpha...));
  }
  static void out(const Tensor& self, const Tensor& other, const Alpha&... alpha, const Tensor& out) {
    binary(kKind, self, other, or_one(alpha...), {"out", &out});
  }
  static void in_place(const Tensor& self, const Tensor& other, const Alpha&... alpha) {
    binary(kKind, self, other, or_one(alpha...), {"self", &self});
  }
  static void scalar_in_place(const Tensor& self, const Scalar& other, const Alpha&... alpha) {
    binary(kKind, self, other, or_one(alpha...), {"self", &self});
  }

  static void define_all(torch::Library& m) {
    const std::string name = kBinaryNames[kKind][0], alpha = sizeof...(Alpha) ? ", *, Scalar alpha=1" : "";
    const auto one = [&](const std::string& schema, auto* host) {
      define(m, schema.c_str(), host, {at::Tag::pointwise});
    };
    one(name + ".Tensor(Tensor self, Tensor other" + alpha + ") -> Tensor", tensor);
    one(name + ".Scalar(Tensor self, Scalar other" + alpha + ") -> Tensor", scalar);
    one(name + ".out(Tensor self, Tensor other" + (alpha.empty() ? ", *" : alpha) + ", Tensor(a!) out) -> ()", out);
    one(name + "_.Tensor(Tensor(a!) self, Tensor other" + alpha + ") -> ()", in_place);
    one(name + "_.Scalar(Tensor(a!) self, Scalar other" + alpha + ") -> ()", scalar_in_place);
  }
};

// The dtype is the caller's choice, so that a gradient which is yet to be summed is not rounded.
Tensor monomial(const Tensor& a, const OptionalTensor& b, const OptionalTensor& divisor, int64_t power,
                const Scalar& factor, at::ScalarType dtype) {
  const Tensor *second = given(b) ? &*b : nullptr, *third = given(divisor) ? &*divisor : nullptr;
  const Operands operands("_monomial", {{"a", &a}, {"b", second}, {"divisor", third}});
  const Check& check = operands.check;
  operands.number("factor", factor);
  check.that(power >= 0 && power <= 64 && (power > 0) == (third != nullptr), "power",
             "must be from 1 to 64 with a divisor, and else 0, got ", power);
  check.that(at::isFloatingType(dtype), "dtype", "must be floating, got ", dtype);
  check.real_dtype("dtype", dtype);
  Shape shape = check.broadcast("a", a.sym_sizes(), "b", second ? second->sym_sizes() : c10::SymIntArrayRef());
  if (third) shape = check.broadcast("the product", shape, "divisor", third->sym_sizes());
  const Tensor y = allocate_following(operands.like(), shape, dtype, {&a, second, third});
  if (!check.fake()) {
    pointwise<Monomial>(check, y.sizes(), {y},
                        {a, second ? PointwiseArg(*second) : PointwiseArg(Scalar(1)),
                         third ? PointwiseArg(*third) : PointwiseArg(Scalar(1))},
                        {.scalar = {factor}, .mode = {int(power)}});
  }
  return y;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  Forms<kAdd, Scalar>::define_all(m);
  Forms<kSub, Scalar>::define_all(m);
  Forms<kMul>::define_all(m);
  Forms<kDiv>::define_all(m);
  define(m, "_monomial(Tensor a, Tensor? b, Tensor? divisor, int power, Scalar factor, ScalarType dtype) -> Tensor",
         monomial, {at::Tag::pointwise});
}

}  // namespace bt
