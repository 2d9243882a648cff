// A model of Metal's simdgroup matrices.
#pragma once

namespace bt::gpu::metal {

template <typename T, int kColumns, int kRows>
struct simdgroup_matrix {
  T elements[2];
  T* thread_elements() { return elements; }
};

using Square = simdgroup_matrix<float, 8, 8>;

void simdgroup_multiply_accumulate(Square& d, Square a, Square b, Square c);

}  // namespace bt::gpu::metal
