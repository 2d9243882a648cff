// Whether tensors share bytes. ATen's check gives up on views that are not dense, such as the two halves of a fused
// cache. This one is exact, except that it answers yes when a search of 2^20 steps has not settled it.
#pragma once
#include <ATen/core/Tensor.h>

namespace bt {

bool overlaps_itself(const at::Tensor& t);
bool overlap(const at::Tensor& a, const at::Tensor& b);

// Whether two views of one storage have the same bytes at each index, once b is broadcast to a's shape.
bool same_elements(const at::Tensor& a, const at::Tensor& b);

}  // namespace bt
