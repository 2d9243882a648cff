// Channels-last images and signals stay channels-last. Every other result is contiguous.
#pragma once
#include <initializer_list>

#include "host/tensors.h"

namespace bt {

// Whether a result of this rank should be channels-last, with dimension 1 innermost. The first input whose layout is
// unambiguous decides: one of that rank (3 to 5), with more than one channel and more than one position. It need not be
// dense.
bool wants_channels_last(i64 rank, std::initializer_list<const Tensor*> inputs);

// Of a dense tensor with dimension 1 innermost.
Shape channels_last_strides(c10::SymIntArrayRef shape);

// As allocate(), with dimension 1 innermost.
Tensor allocate_channels_last(const Tensor& like, c10::SymIntArrayRef shape, at::ScalarType dtype);

// As allocate(), in the layout that those inputs ask for.
Tensor allocate_following(const Tensor& like, c10::SymIntArrayRef shape, at::ScalarType dtype,
                          std::initializer_list<const Tensor*> inputs);
inline Tensor allocate_following(const Tensor& x, at::ScalarType dtype) {
  return allocate_following(x, x.sym_sizes(), dtype, {&x});
}
inline Tensor allocate_following(const Tensor& x) { return allocate_following(x, x.scalar_type()); }

}  // namespace bt
