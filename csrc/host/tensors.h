// From tensors to what kernels see: an Operand and a pointer.
#pragma once
#include <ATen/core/Tensor.h>

#include <optional>

#include "common/operand.h"
#include "cpu/kernel.h"

namespace bt {

using at::Tensor;
using c10::SymInt;
using OptionalTensor = std::optional<Tensor>;
using Shape = c10::SmallVector<SymInt, 6>;

DType element_type(at::ScalarType dtype);
DType dtype_of(const Tensor& t);  // as element_type(), but kI8 for uint8 too

// How many bytes past a 16-byte boundary t starts.
i64 misalignment(const Tensor& t);

// The dtype that sums and statistics of t's dtype are kept in.
inline at::ScalarType arithmetic_type(const Tensor& t) {
  return t.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

inline bool given(const OptionalTensor& t) { return t && t->defined(); }

// The shape of t without its last dimension, and with another in its place.
Shape leading_shape(const Tensor& t);
Shape with_last(const Tensor& t, SymInt size);

// Asks for huge pages for a new CPU tensor of 32 MB or more. Faulting in small ones takes longer than most kernels.
Tensor with_huge_pages(Tensor fresh);

// An uninitialised, contiguous tensor on like's device.
Tensor allocate(const Tensor& like, c10::SymIntArrayRef shape, at::ScalarType dtype);
inline Tensor allocate(const Tensor& like, c10::SymIntArrayRef shape) {
  return allocate(like, shape, like.scalar_type());
}
inline Tensor allocate(const Tensor& like) { return allocate(like, like.sym_sizes()); }

// Stands in for an output that was not asked for.
inline Tensor empty_placeholder(const Tensor& like) { return allocate(like, {0}); }

// The strides and dtype of a tensor of up to four dimensions.
Operand describe(const Tensor& t);
inline Operand describe(const OptionalTensor& t) { return given(t) ? describe(*t) : Operand{}; }

// A tensor with its Operand, copied only if it did not have the layout that was asked for.
struct TensorOperand {
  Tensor tensor;
  Operand operand = {};
};

// The last stride is 1.
TensorOperand with_unit_step(const Tensor& t);

// As [rows, last dimension]. The last stride is 1 unless `any_step`.
TensorOperand as_rows(const Tensor& t, bool any_step = false);
inline TensorOperand as_rows(const OptionalTensor& t) { return given(t) ? as_rows(*t) : TensorOperand{}; }
i64 row_count(const Tensor& t);

// An integer for each sequence, from a tensor of shape [B], or one for all of them, from a 0-d tensor.
struct PerSequenceTensor {
  PerSequenceTensor() = default;  // zero for every sequence
  explicit PerSequenceTensor(const Tensor& t);

  Tensor tensor;  // undefined if the value travels in `counts`
  PerSequence counts = {};
};

inline Real real(double value) { return {__builtin_bit_cast(u64, value), float(value)}; }

// torch rounds a number to a half tensor's dtype before it compares them.
double round_for_comparison(double value, const Tensor& x);

// The one element of a CPU tensor, read without the dispatcher.
at::Scalar number_in(const Tensor& t);

// What a launch accepts for a pointer. Null stands for a tensor that is absent or empty.
inline const Tensor* present(const Tensor& t) { return t.defined() && t.numel() > 0 ? &t : nullptr; }
inline const Tensor* present(const OptionalTensor& t) { return t ? present(*t) : nullptr; }
inline const Tensor* present(const TensorOperand& t) { return present(t.tensor); }
inline const Tensor* present(const PerSequenceTensor& t) { return present(t.tensor); }

namespace cpu {

template <typename Element>
Element* address(const Tensor* t) {
  if (!t) return nullptr;
  if constexpr (std::is_const_v<Element>) {
    return static_cast<Element*>(t->const_data_ptr());
  } else {
    return static_cast<Element*>(t->mutable_data_ptr());
  }
}

// Runs the best build of a kernel that this processor has.
template <typename Result, typename Params, typename... Elements, typename... Tensors>
void launch(const Builds<Result(const Params&, Elements*...)>& kernel, const Params& p, const Tensors&... tensors) {
  kernel.run(p, address<Elements>(present(tensors))...);
}

}  // namespace cpu
}  // namespace bt
