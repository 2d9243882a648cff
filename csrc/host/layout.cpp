#include "host/layout.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_strided.h>

namespace bt {
namespace {

bool known_to_be(const SymInt& value, i64 number) { return TORCH_GUARD_OR_FALSE(value.sym_eq(number)); }

bool steps(const Tensor& t, i64 d) { return !known_to_be(t.sym_size(d), 1) && !known_to_be(t.sym_stride(d), 0); }

}  // namespace

bool wants_channels_last(i64 rank, std::initializer_list<const Tensor*> inputs) {
  if (rank < 3 || rank > 5) return false;
  for (const Tensor* t : inputs) {
    if (!t || t->dim() != rank || !steps(*t, 1)) continue;
    for (i64 d = rank - 1; d > 1; --d) {
      if (steps(*t, d)) return !known_to_be(t->sym_stride(d), 1) && known_to_be(t->sym_stride(1), 1);
    }
  }
  return false;
}

Shape channels_last_strides(c10::SymIntArrayRef shape) {
  Shape strides(shape.size(), 1);
  strides[0] = shape[1].max(1);
  for (size_t d = shape.size() - 1; d > 1; --d) {
    strides[d] = strides[0];
    strides[0] *= shape[d].max(1);
  }
  return strides;
}

Tensor allocate_channels_last(const Tensor& like, c10::SymIntArrayRef shape, at::ScalarType dtype) {
  const Shape strides = channels_last_strides(shape);
  if (!like.is_cpu()) return at::empty_strided_symint(shape, strides, like.options().dtype(dtype));
  return with_huge_pages(
      at::detail::empty_strided_cpu(C10_AS_INTARRAYREF_SLOW(shape), C10_AS_INTARRAYREF_SLOW(strides), dtype));
}

Tensor allocate_following(const Tensor& like, c10::SymIntArrayRef shape, at::ScalarType dtype,
                          std::initializer_list<const Tensor*> inputs) {
  return wants_channels_last(shape.size(), inputs) ? allocate_channels_last(like, shape, dtype)
                                                   : allocate(like, shape, dtype);
}

}  // namespace bt
