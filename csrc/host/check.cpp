#include "host/check.h"

#include <cmath>
#include <sstream>

#include "host/overlap.h"

namespace bt {
namespace {

bool is_half(at::ScalarType dtype) { return dtype == at::kHalf || dtype == at::kBFloat16; }

}  // namespace

Text::Text(double value) {
  std::ostringstream out;
  out.precision(15);
  out << value;
  text = out.str();
}
Text::Text(const SymInt& value) : text(c10::str(value)) {}
Text::Text(c10::SymIntArrayRef shape) : text(c10::str(shape)) {}
Text::Text(at::ScalarType dtype) : text(c10::getDtypeNames(dtype).first) {}
Text::Text(at::Device device) : text(device.str()) {}

Check::Check(const char* op, const char* name, const Tensor& first, NoActivations)
    : op_(op), main_name_(name), device_(at::kCPU), dtype_(at::kFloat) {
  that(first.defined(), name, "must be a tensor, got None");
  device_ = first.device();
  target_ = device_.is_meta() ? Target::fake : gpu::has_backend(device_.type()) ? Target::gpu : Target::cpu;
}

Check::Check(const char* op, const char* name, const Tensor& main) : Check(op, name, main, NoActivations{}) {
  dtype_ = main.scalar_type();
  that(dtype_ == at::kFloat || dtype_ == at::kDouble || is_half(dtype_), name,
       "must be float32, float16, bfloat16 or float64, got ", dtype_);
  that(dtype_ != at::kDouble || target_ != Target::gpu, name, "must be float32, float16 or bfloat16 on a GPU, got ",
       dtype_);
}

void Check::raise(const char* name, std::initializer_list<Text> parts) const {
  std::string message = std::string("brotensor::") + op_ + ": " + name + " ";
  for (const Text& part : parts) message += part.text;
  TORCH_CHECK(false, message);
}

void Check::device(const char* name, const Tensor& t) const {
  that(t.defined(), name, "must be a tensor, got None");
  that(t.device() == device_, name, "must be on ", device_, " like ", main_name_, ", got ", t.device());
}

void Check::floating(const char* name, const Tensor& t) const {
  device(name, t);
  const at::ScalarType found = t.scalar_type();
  if (found == dtype_ || (found == at::kFloat && is_half(dtype_)) || (dtype_ == at::kFloat && is_half(found))) return;
  const char* others = dtype_ == at::kFloat ? ", float16 or bfloat16" : is_half(dtype_) ? " or float32" : "";
  fail(name, "must be ", dtype_, others, " beside ", dtype_, " ", main_name_, ", got ", found);
}

void Check::floating(const char* name, const OptionalTensor& t, c10::SymIntArrayRef sizes) const {
  if (!given(t)) return;
  floating(name, *t);
  shape(name, *t, sizes);
}

void Check::dtype(const char* name, const Tensor& t, at::ScalarType dtype) const {
  device(name, t);
  that(t.scalar_type() == dtype, name, "must be ", dtype, ", got ", t.scalar_type());
}

void Check::indices(const char* name, const Tensor& t) const {
  device(name, t);
  that(t.scalar_type() == at::kInt || t.scalar_type() == at::kLong, name, "must be int32 or int64, got ",
       t.scalar_type());
}

void Check::per_sequence(const char* name, const Tensor& t, const SymInt& batch) const {
  if (!t.defined() || t.dim() > 0 || !t.is_cpu()) device(name, t);
  that(t.scalar_type() == at::kInt || t.scalar_type() == at::kLong, name, "must be int32 or int64, got ",
       t.scalar_type());
  if (t.dim() > 0) shape(name, t, {batch});
}

void Check::rank(const char* name, const Tensor& t, i64 rank, const char* form) const {
  that(t.dim() == rank, name, "must be ", form, ", got shape ", t.sym_sizes());
}

void Check::has_last_dim(const char* name, const Tensor& t) const {
  that(t.dim() > 0, name, "must have at least one dimension, got shape ", t.sym_sizes());
}

void Check::shape(const char* name, const Tensor& t, c10::SymIntArrayRef shape) const {
  const c10::SymIntArrayRef found = t.sym_sizes();
  bool same = found.size() == shape.size();
  for (size_t d = 0; same && d < shape.size(); ++d) same = holds(found[d].sym_eq(shape[d]));
  that(same, name, "must have shape ", shape, ", got ", found);
}

void Check::mask(const char* name, const OptionalTensor& t, c10::SymIntArrayRef shape) const {
  if (!given(t)) return;
  dtype(name, *t, at::kBool);
  bool fits = size_t(t->dim()) <= shape.size();
  for (i64 back = 1; fits && back <= t->dim(); ++back) {
    const SymInt size = t->sym_size(-back);
    fits = TORCH_GUARD_OR_FALSE(size.sym_eq(1)) || holds(size.sym_eq(shape[shape.size() - back]));
  }
  that(fits, name, "must broadcast to ", shape, ", got shape ", t->sym_sizes());
}

void Check::rng(const Tensor& t) const {
  dtype("rng", t, at::kLong);
  shape("rng", t, {2});
}

void Check::same_dtype_and_shape(const char* name, const Tensor& t, const Tensor& other) const {
  dtype(name, t, other.scalar_type());
  shape(name, t, other.sym_sizes());
}

Shape Check::broadcast(const char* name, c10::SymIntArrayRef shape, const char* other_name,
                       c10::SymIntArrayRef other) const {
  Shape result(max(shape.size(), other.size()));
  for (size_t back = 1; back <= result.size(); ++back) {
    const SymInt first = back <= shape.size() ? shape[shape.size() - back] : 1;
    const SymInt second = back <= other.size() ? other[other.size() - back] : 1;
    const bool stretched = TORCH_GUARD_OR_FALSE(first.sym_eq(1));
    that(stretched || TORCH_GUARD_OR_FALSE(second.sym_eq(1)) || holds(first.sym_eq(second)), other_name,
         "must broadcast with ", name, " of shape ", shape, ", got shape ", other);
    result[result.size() - back] = stretched ? second : first;
  }
  return result;
}

void Check::real_dtype(const char* name, at::ScalarType dtype, bool by_value) const {
  const bool integer = dtype == at::kBool || dtype == at::kByte || dtype == at::kChar || dtype == at::kShort ||
                       dtype == at::kInt || dtype == at::kLong;
  that(integer || dtype == at::kFloat || dtype == at::kDouble || is_half(dtype), name,
       "must be float32, float16, bfloat16, float64, a signed integer, uint8 or bool, got ", dtype);
  that(dtype != at::kDouble || target_ != Target::gpu || by_value, name,
       "must be float32, float16 or bfloat16 on a GPU, got ", dtype);
}

void Check::float32_or_half(const char* name, at::ScalarType dtype) const {
  that(dtype == at::kFloat || is_half(dtype), name, "must be float32, float16 or bfloat16, got ", dtype);
}

void Check::finite(const char* name, double value) const {
  that(std::isfinite(value), name, "must be finite, got ", value);
}

void Check::at_least(const char* name, double value, double low) const {
  that(std::isfinite(value) && value >= low, name, "must be finite and at least ", low, ", got ", value);
}

void Check::probability(const char* name, double value) const {
  that(value >= 0 && value <= 1, name, "must be between 0 and 1, got ", value);
}

Activation Check::activation(const char* name, std::string_view value) const {
  constexpr std::string_view kNames[] = {"none", "relu", "gelu", "gelu_exact", "silu", "quick_gelu"};
  for (int kind = kIdentity; kind <= kQuickGelu; ++kind) {
    if (value == kNames[kind]) return Activation(kind);
  }
  fail(name, "must be none, relu, gelu, gelu_exact, silu or quick_gelu, got '", value, "'");
}

std::optional<i64> Check::first_out_of_range(const Tensor& indices, i64 low, i64 high) const {
  const bool by_value = indices.dim() == 0 && indices.is_cpu();
  if (fake() || !(on_cpu() || by_value) || indices.numel() == 0) return std::nullopt;
  const Tensor dense = indices.contiguous();
  const void* data = dense.const_data_ptr();
  const DType dtype = dtype_of(dense);
  for (i64 i = 0, n = dense.numel(); i < n; ++i) {
    const i64 index = read_index(data, dtype, i);
    if (index < low || index > high) return index;
  }
  return std::nullopt;
}

void Check::row_indices(const char* name, const Tensor& indices, i64 rows) const {
  if (const auto bad = first_out_of_range(indices, 0, rows - 1))
    fail(name, "must name rows of the table, got ", *bad, " for ", rows, " rows");
}

void Check::writable(const char* name, const Tensor& t) const {
  that(fake() || !overlaps_itself(t), name, "is written, so its elements must not share memory, got strides ",
       t.sym_strides());
}

void Check::no_overlap(const char* name, const Tensor& t, const char* other_name, const Tensor& other) const {
  that(fake() || !overlap(t, other), name, "is written, so it must not share memory with ", other_name);
}

void Check::no_partial_overlap(const char* name, const Tensor& t, const char* other_name, const Tensor& other) const {
  that(fake() || !t.is_alias_of(other) || same_elements(t, other) || !overlap(t, other), name,
       "is written, so it must be the same view as ", other_name, " or share no memory with it");
}

}  // namespace bt
