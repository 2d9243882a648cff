// What the ops on images and signals share: their integer arguments, and dense copies in either layout.
#pragma once
#include "common/images.h"
#include "host/check.h"
#include "host/layout.h"

namespace bt {

// No size, stride or padding that is an argument may pass this, so that the product of two cannot overflow.
inline constexpr i64 kMaxExtent = i64(1) << 30;

i64 extent(const Check& check, const char* name, i64 value, i64 minimum);

// An `int[count]` argument. The dispatcher lets a list of any length through; one value stands for all.
using Extents = c10::SmallVector<int64_t, 4>;
Extents extents(const Check& check, const char* name, at::IntArrayRef values, size_t count, i64 minimum);

// The same checks for a size that may be symbolic.
void check_extent(const Check& check, const char* name, const SymInt& value, i64 minimum);

// `x` is [N, C, H, W], or with one axis [N, C, L].
void check_images(const Check& check, const char* name, const Tensor& x, i64 axes = 2);

inline bool has_channels_last(const Tensor& x) { return wants_channels_last(x.dim(), {&x}); }

// Uninitialised and dense.
Tensor allocate_images(const Tensor& like, c10::SymIntArrayRef shape, at::ScalarType dtype, bool channels_last);
bool is_dense(const Tensor& t, bool channels_last);

// to = from, for any strides and floating dtypes. It transposes in tiles, which ATen's copy does not.
void copy_into(const Check& check, const Tensor& to, const Tensor& from);

// t itself, if it already has that layout and dtype.
Tensor dense_images(const Check& check, const Tensor& t, bool channels_last, at::ScalarType dtype);
inline Tensor dense_images(const Check& check, const Tensor& t, bool channels_last) {
  return dense_images(check, t, channels_last, t.scalar_type());
}

// Of a dense tensor. All dimensions between the channels and the last count as rows.
Images describe_images(const Tensor& t, bool channels_last);

}  // namespace bt
