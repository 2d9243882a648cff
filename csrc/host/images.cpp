#include "host/images.h"

#include "host/basic_pointwise.h"
#include "host/pointwise.h"

namespace bt {

i64 extent(const Check& check, const char* name, i64 value, i64 minimum) {
  check_extent(check, name, value, minimum);
  return value;
}

Extents extents(const Check& check, const char* name, at::IntArrayRef values, size_t count, i64 minimum) {
  if (count == 1) check.that(values.size() == 1, name, "must be one integer, got ", values.size());
  check.that(values.size() == count || values.size() == 1, name, "must be one integer or ", count, ", got ",
             values.size());
  Extents all;
  for (size_t i = 0; i < count; ++i) all.push_back(extent(check, name, values[values.size() > 1 ? i : 0], minimum));
  return all;
}

void check_extent(const Check& check, const char* name, const SymInt& value, i64 minimum) {
  check.that(value.sym_ge(minimum), name, "must be at least ", minimum, ", got ", value);
  const std::optional<int64_t> known = value.maybe_as_int();
  check.that(known.value_or(0) <= kMaxExtent, name, "must be at most ", kMaxExtent, ", got ", value);
}

void check_images(const Check& check, const char* name, const Tensor& x, i64 axes) {
  check.rank(name, x, axes + 2, axes == 1 ? "[N, C, L]" : axes == 2 ? "[N, C, H, W]" : "[N, C, D, H, W]");
}

Tensor allocate_images(const Tensor& like, c10::SymIntArrayRef shape, at::ScalarType dtype, bool channels_last) {
  return channels_last ? allocate_channels_last(like, shape, dtype) : allocate(like, shape, dtype);
}

bool is_dense(const Tensor& t, bool channels_last) {
  if (!channels_last || t.numel() == 0) return t.is_contiguous();
  i64 stride = t.size(1);
  if (stride > 1 && t.stride(1) != 1) return false;
  for (i64 d = t.dim() - 1; d >= 0; d -= d == 2 ? 2 : 1) {
    if (t.size(d) > 1 && t.stride(d) != stride) return false;
    stride *= t.size(d);
  }
  return true;
}

void copy_into(const Check& check, const Tensor& to, const Tensor& from) {
  pointwise<Move>(check, to.sizes(), {to}, {from});
}

Tensor dense_images(const Check& check, const Tensor& t, bool channels_last, at::ScalarType dtype) {
  if (t.scalar_type() == dtype && is_dense(t, channels_last)) return t;
  const Tensor copy = allocate_images(t, t.sym_sizes(), dtype, channels_last);
  copy_into(check, copy, t);
  return copy;
}

Images describe_images(const Tensor& t, bool channels_last) {
  const i64 inner = channels_last ? t.size(1) : 1, height = c10::multiply_integers(t.sizes().slice(2, t.dim() - 3));
  return {t.size(0) * (channels_last ? 1 : t.size(1)), height, t.size(-1), inner, dtype_of(t), misalignment(t) == 0};
}

}  // namespace bt
