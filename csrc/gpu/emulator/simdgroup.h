// A model of Metal's simdgroup matrices. Lane 0 holds the whole matrix and does all the work. It runs first
// in one thread order and last in the other, so a barrier that is missing before a load or after a store
// shows.
#pragma once
#include "common/scalar.h"

namespace bt::gpu {

bool in_first_lane();

using half = f16;
using bfloat = bf16;

namespace metal {

struct ulong2 {
  explicit ulong2(u64) {}
};

template <typename T, int kColumns, int kRows>
struct simdgroup_matrix {
  float v[kRows][kColumns];
};

template <typename T>
using Square = simdgroup_matrix<T, 8, 8>;

template <typename T, int kColumns, int kRows>
simdgroup_matrix<T, kColumns, kRows> make_filled_simdgroup_matrix(T value) {
  simdgroup_matrix<T, kColumns, kRows> m;
  for (int i = 0; i < kRows * kColumns; ++i) m.v[i / kColumns][i % kColumns] = value;
  return m;
}

template <typename T>
[[gnu::noinline]] void simdgroup_load(Square<T>& m, const T* from, u64 pitch, ulong2 = ulong2(0),
                                      bool transpose = false) {
  if (!in_first_lane()) return;
  for (int i = 0; i < 64; ++i) (transpose ? m.v[i % 8][i / 8] : m.v[i / 8][i % 8]) = widen(from[i / 8 * pitch + i % 8]);
}

[[gnu::noinline]] inline void simdgroup_store(const Square<float>& m, float* to, u64 pitch) {
  if (!in_first_lane()) return;
  for (int i = 0; i < 64; ++i) to[i / 8 * pitch + i % 8] = m.v[i / 8][i % 8];
}

template <typename T>
[[gnu::noinline]] void simdgroup_multiply_accumulate(Square<float>& d, const Square<T>& a, const Square<T>& b,
                                                     const Square<float>& c) {
  if (!in_first_lane()) return;
  Square<float> sum = c;
  for (int row = 0; row < 8; ++row) {
    for (int k = 0; k < 8; ++k) {
      for (int column = 0; column < 8; ++column) sum.v[row][column] += a.v[row][k] * b.v[k][column];
    }
  }
  d = sum;
}

}  // namespace metal

[[gnu::noinline]] inline void multiply_elements(metal::Square<float>& m, const metal::Square<float>& by) {
  if (!in_first_lane()) return;
  for (int i = 0; i < 64; ++i) m.v[i / 8][i % 8] *= by.v[i / 8][i % 8];
}

}  // namespace bt::gpu
