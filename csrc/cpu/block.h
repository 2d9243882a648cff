// Moves blocks between a tensor of any floating dtype and strides and a kernel's own buffers. Kernels call
// these once per tile, which keeps dtypes and layouts out of their templates.
#pragma once
#include "cpu/vec.h"

namespace bt::cpu::BT_ISA {

// A matrix in memory, from some element on.
struct Block {
  const void* data;
  DType dtype;
  i64 stride, step;  // between rows and between columns

  BT_FN Block at(i64 row, i64 column) const {
    return {advance(data, dtype, row * stride + column * step), dtype, stride, step};
  }
  BT_FN Block transposed() const { return {data, dtype, step, stride}; }
};

// A tensor of two dimensions.
BT_FN Block matrix(const void* data, const Operand& t) { return {data, t.dtype, t.stride[0], t.step}; }

// Prefetches the first `columns` of each row, whose elements are consecutive. The rows need not exist.
BT_FN void prefetch_rows(const Block& from, i64 rows, i64 columns) {
  const i64 size = size_of(from.dtype);
  for (i64 row = 0; row < rows; ++row) {
    const char* start = static_cast<const char*>(from.data) + row * from.stride * size;
    for (i64 byte = 0; byte < columns * size; byte += 64) __builtin_prefetch(start + byte, 0, 2);
  }
}

// to[r * pitch + c] = from(r, c), then zeros up to a whole vector. Either stride of `from` may be the unit
// one.
template <typename A>
void read_block(const Block& from, i64 rows, i64 columns, A* to, i64 pitch);

// to[i * step] = from[i], rounded to dtype.
template <typename A>
void write_row(const A* from, i64 n, void* to, DType dtype, i64 step = 1);

// A row as consecutive values of type A: the row itself if it is that already, and else a copy in `staging`, which has
// room for n rounded up to a whole vector.
template <typename A>
BT_FN const A* read_row(const void* data, DType dtype, i64 step, i64 n, A* staging) {
  if (dtype == DTypeOf<A>::value && step == 1) return static_cast<const A*>(data);
  read_block(Block{data, dtype, 0, step}, 1, n, staging, 0);
  return staging;
}

// Copies n elements, converting if the floating dtypes differ.
void copy_row(const void* from, DType from_dtype, i64 from_step, i64 n, void* to, DType to_dtype, i64 to_step);

}  // namespace bt::cpu::BT_ISA
