// What the host code of this family shares: real pairs, to and from the complex tensors that ATen transforms.
#pragma once
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/view_as_real.h>

#include "host/check.h"

namespace bt {

// It has at least `rank` dimensions, which `form` names, and the last is the two parts.
inline void check_pairs(const Check& check, const char* name, const Tensor& t, i64 rank, const char* form) {
  check.that(t.dim() >= rank && holds(t.sym_size(-1).sym_eq(2)), name, "must be ", form, ", got shape ", t.sym_sizes());
}

// While an instance exists, this thread's views are plain tensors, which autograd does not track.
using Untracked = at::AutoDispatchBelowADInplaceOrView;

// Contiguous, and in the dtype that it is computed in.
inline Tensor widened(const Tensor& t) {
  const at::ScalarType dtype = arithmetic_type(t);
  return t.scalar_type() == dtype ? t.contiguous() : t.to(dtype, false, false, at::MemoryFormat::Contiguous);
}

inline Tensor as_complex(const Tensor& complex_bits) {
  const Tensor wide = widened(complex_bits);
  const bool whole = wide.storage_offset() % 2 == 0 && misalignment(wide) % (2 * wide.element_size()) == 0;
  // A dimension of size 1 may have any stride, until a view gives it the usual one.
  return at::view_as_complex(whole ? wide.view(-1).view(wide.sizes()) : wide.clone(at::MemoryFormat::Contiguous));
}

inline Tensor as_pairs(const Tensor& z) { return at::view_as_real(z.contiguous()); }

}  // namespace bt
