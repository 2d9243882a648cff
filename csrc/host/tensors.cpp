#include "host/tensors.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/_local_scalar_dense_cpu_dispatch.h>
#include <ATen/ops/empty.h>
#include <sys/mman.h>

namespace bt {
namespace {

Operand last_dimension(const Tensor& t) {
  Operand operand = {};
  operand.step = t.dim() > 0 && t.size(-1) > 1 ? t.stride(-1) : 1;
  operand.dtype = dtype_of(t);
  operand.vectorizable = operand.step == 1 && misalignment(t) == 0;
  return operand;
}

// The one stride that walks all leading dimensions, if there is one.
std::optional<i64> row_stride(const Tensor& t) {
  i64 stride = 0, rows = 1;
  for (i64 d = t.dim() - 2; d >= 0; --d) {
    if (t.size(d) == 1) continue;
    if (rows == 1) stride = t.stride(d);
    if (t.stride(d) != stride * rows && t.numel() > 0) return std::nullopt;
    rows *= t.size(d);
  }
  return stride;
}

}  // namespace

DType element_type(at::ScalarType dtype) {
  switch (dtype) {
    case at::kFloat: return kF32;
    case at::kHalf: return kF16;
    case at::kBFloat16: return kBF16;
    case at::kDouble: return kF64;
    case at::kLong: return kI64;
    case at::kInt: return kI32;
    case at::kShort: return kI16;
    case at::kChar: return kI8;
    case at::kByte: return kU8;
    case at::kBool: return kBool;
    default: TORCH_INTERNAL_ASSERT(false, "an unchecked dtype reached a kernel: ", dtype);
  }
}

DType dtype_of(const Tensor& t) { return t.scalar_type() == at::kByte ? kI8 : element_type(t.scalar_type()); }

i64 misalignment(const Tensor& t) {
  // An MPS tensor's data pointer is a handle; its buffer is aligned.
  if (t.is_mps()) return t.storage_offset() * t.element_size() % 16;
  return reinterpret_cast<uintptr_t>(t.const_data_ptr()) % 16;
}

Shape leading_shape(const Tensor& t) { return Shape(t.sym_sizes().begin(), t.sym_sizes().end() - 1); }

Shape with_last(const Tensor& t, SymInt size) {
  Shape shape = leading_shape(t);
  shape.push_back(std::move(size));
  return shape;
}

Tensor with_huge_pages(Tensor fresh) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kPage = 2 << 20, kAlwaysMapped = 32 << 20;
  if (const uintptr_t bytes = fresh.nbytes(); bytes >= kAlwaysMapped) {
    const uintptr_t start = reinterpret_cast<uintptr_t>(fresh.const_data_ptr()), first = round_up(start, kPage);
    madvise(reinterpret_cast<void*>(first), (start + bytes - first) / kPage * kPage, MADV_HUGEPAGE);
  }
#endif
  return fresh;
}

Tensor allocate(const Tensor& like, c10::SymIntArrayRef shape, at::ScalarType dtype) {
  // Skipping the dispatcher is a good part of a one-row call.
  if (like.is_cpu()) return with_huge_pages(at::detail::empty_cpu(C10_AS_INTARRAYREF_SLOW(shape), dtype));
  return at::empty_symint(shape, like.options().dtype(dtype));
}

Operand describe(const Tensor& t) {
  TORCH_INTERNAL_ASSERT(t.dim() <= 4);
  Operand operand = last_dimension(t);
  for (i64 d = 0; d + 1 < t.dim(); ++d) operand.stride[d] = t.size(d) == 1 ? 0 : t.stride(d);
  return operand;
}

TensorOperand with_unit_step(const Tensor& t) {
  const Operand operand = describe(t);
  return operand.step == 1 || t.numel() == 0 ? TensorOperand{t, operand} : with_unit_step(t.contiguous());
}

TensorOperand as_rows(const Tensor& t, bool any_step) {
  Operand operand = last_dimension(t);
  const std::optional<i64> stride = row_stride(t);
  if (!stride || (operand.step != 1 && !any_step && t.numel() > 0)) return as_rows(t.contiguous());
  operand.stride[0] = *stride;
  return {t, operand};
}

i64 row_count(const Tensor& t) { return c10::multiply_integers(t.sizes().begin(), t.sizes().end() - 1); }

double round_for_comparison(double value, const Tensor& x) {
  if (x.scalar_type() == at::kHalf) return float(at::Half(float(value)));
  return x.scalar_type() == at::kBFloat16 ? float(at::BFloat16(float(value))) : value;
}

at::Scalar number_in(const Tensor& t) { return at::cpu::_local_scalar_dense(t); }

PerSequenceTensor::PerSequenceTensor(const Tensor& t) {
  if (t.dim() == 0 && t.is_cpu()) {
    counts = {read_index(t.const_data_ptr(), dtype_of(t), 0), 0, kAbsent};
  } else {
    tensor = t;
    counts = {0, t.dim() == 0 ? 0 : t.stride(0), dtype_of(t)};
  }
}

}  // namespace bt
