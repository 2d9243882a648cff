// The matrix instructions of both kinds of GPU. NVIDIA's follow the PTX ISA's tables for m16n8k16 and ldmatrix. For
// Apple's, the Metal back end's own code runs on a model of simdgroup_matrix.
#include <cstring>

#include "gpu/emulator/lane.h"
#include "gpu/emulator/machine.h"
#include "gpu/emulator/simdgroup.h"
#include "gpu/fragment.h"
#include "gpu/metal/simdgroup_fragment.h"

namespace bt::gpu {
namespace {

using emulator::kLanes;
using emulator::Matrices;

Matrices matrices = Matrices::nvidia;

struct Product {
  Sums *sums, a, b;
};

// Two m16n8k16 side by side. The ISA calls lane / 4 the group, and lane % 4 the thread in it.
void multiply_as_nvidia(void* const* operands) {
  using Row = float __attribute__((vector_size(64)));
  float a[16][16];
  Row b[16], c[16];
  for (int lane = 0; lane < kLanes; ++lane) {
    const Product& own = *static_cast<Product*>(operands[lane]);
    const int group = lane >> 2, first = lane % 4 * 2;
    for (int i = 0; i < 8; ++i) {
      a[group + (i & 2 ? 8 : 0)][first + (i & 1) + (i >= 4 ? 8 : 0)] = own.a.v[i];
      b[first + (i & 1) + (i & 2 ? 8 : 0)][group + i / 4 * 8] = own.b.v[i];
      c[group + (i & 2 ? 8 : 0)][first + (i & 1) + i / 4 * 8] = own.sums->v[i];
    }
  }
  for (int row = 0; row < 16; ++row) {
    Row sum = c[row];
    for (int k = 0; k < 16; ++k) sum += a[row][k] * b[k];
    c[row] = sum;
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 8; ++i)
      static_cast<Product*>(operands[lane])->sums->v[i] = c[lane / 4 + (i & 2) * 4][lane % 4 * 2 + i % 2 + i / 4 * 8];
  }
}

struct SquareProduct {
  metal::Square a, b, c;
};

// The lanes of an Apple GPU, by the row and the pair of columns that they hold.
constexpr int kAppleLanes[8][4] = {{0, 1, 8, 9},     {2, 3, 10, 11},   {4, 5, 12, 13},   {6, 7, 14, 15},
                                   {16, 17, 24, 25}, {18, 19, 26, 27}, {20, 21, 28, 29}, {22, 23, 30, 31}};

void multiply_as_apple(void* const* operands) {
  SquareProduct* holder[8][4];
  for (int i = 0; i < kLanes; ++i)
    holder[i / 4][i % 4] =
        static_cast<SquareProduct*>(operands[matrices == Matrices::apple ? kAppleLanes[i / 4][i % 4] : i]);
  for (int row = 0; row < 8; ++row) {
    for (int k = 0; k < 8; ++k) {
      const float a = holder[row][k / 2]->a.elements[k % 2];
      for (int pair = 0; pair < 4; ++pair) {
        holder[row][pair]->c.elements[0] += a * holder[k][pair]->b.elements[0];
        holder[row][pair]->c.elements[1] += a * holder[k][pair]->b.elements[1];
      }
    }
  }
}

struct MatrixLoad {
  u32* pairs;
  u16 row[8];
  bool transposed;
};

void hand_out_rows(void* const* operands) {
  const auto of = [&](int lane) { return static_cast<MatrixLoad*>(operands[lane]); };
  for (int lane = 0; lane < kLanes; ++lane) {
    const int group = lane >> 2, first = lane % 4 * 2;
    for (int m = 0; m < 4; ++m) {
      of(lane)->pairs[m] = of(lane)->transposed
                               ? of(8 * m + first)->row[group] | u32(of(8 * m + first + 1)->row[group]) << 16
                               : of(8 * m + group)->row[first] | u32(of(8 * m + group)->row[first + 1]) << 16;
    }
  }
}

bool is_nvidia() { return matrices == Matrices::nvidia; }

}  // namespace

void emulator::set_matrices(Matrices kind) { matrices = kind; }

void metal::simdgroup_multiply_accumulate(Square& d, Square a, Square b, Square c) {
  SquareProduct own = {a, b, c};
  emulator::together(multiply_as_apple, &own);
  d = own.c;
}

int fragment_row(Place at) { return is_nvidia() ? lane_of(at) / 4 : simdgroup::fragment_row(at); }
int fragment_column(Place at) { return is_nvidia() ? at.rank % 4 * 2 : simdgroup::fragment_column(at); }
int far_row_mate() { return is_nvidia() ? 2 : simdgroup::far_row_mate(); }
int lane_holding(int row, int column) {
  return is_nvidia() ? 4 * row + column / 2 : simdgroup::lane_holding(row, column);
}
bool mma_transposes_right() { return is_nvidia() || simdgroup::mma_transposes_right(); }
bool has_load_matrices() { return is_nvidia(); }

template <typename T>
void mma(Place at, Sums& sums, Fragment<T> left, RightFragment<T> right) {
  if (emulator::declared_fragments() != DTypeOf<T>::value) emulator::fault("a product's type is not its kFragments");
  if (!is_nvidia()) return simdgroup::mma(at, sums, left, right);
  Product own = {&sums, widened(left), widened(right.held)};
  emulator::together(multiply_as_nvidia, &own);
}

template void mma(Place, Sums&, Fragment<float>, RightFragment<float>);
template void mma(Place, Sums&, Fragment<f16>, RightFragment<f16>);
template void mma(Place, Sums&, Fragment<bf16>, RightFragment<bf16>);

void load_matrices(u32* pairs, const void* row, bool transposed) {
  touch_shared(row, 16);
  MatrixLoad own = {pairs, {}, transposed};
  std::memcpy(own.row, row, sizeof own.row);
  emulator::together(hand_out_rows, &own);
}

}  // namespace bt::gpu
