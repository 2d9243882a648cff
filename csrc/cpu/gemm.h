// The GEMM core: two register-tiled products for data in cache, and a blocked, threaded driver over them
// whose operands come from pluggable loaders.
#pragma once
#include "cpu/block.h"
#include "cpu/threads.h"

namespace bt::cpu::BT_ISA {

// Calls body(integral_constant<n>) for a run-time n from 1 to kMax.
template <int kMax, typename Body>
BT_FN void with_constant(i64 n, Body&& body) {
  if constexpr (kMax > 1) {
    if (n < kMax) return with_constant<kMax - 1>(n, body);
  }
  body(std::integral_constant<int, kMax>{});
}

// The register tile of multiply(): this many rows by this many vectors.
inline constexpr int kTileRows = kRegisters >= 16 ? 6 : 3;
inline constexpr int kTileVectors = kRegisters >= 32 ? 4 : 2;

template <typename A>
inline constexpr int kPanelWidth = kTileVectors * kLanes<A>;

// With bf16_pairs, each float of both operands holds two consecutive bfloat16 values along the depth, and
// one instruction multiplies both. It needs Processor::bf16_dot.
enum class Product { plain, bf16_pairs };

// Of floats that bfloat16 holds exactly.
BT_FN Vec<float> pair_of(Vec<float> first, Vec<float> second) {
  const Vec<int32_t> low = at::vec::cast<int32_t>(first) >> Vec<int32_t>(16);
  return second | at::vec::cast<float>(low & Vec<int32_t>(0xffff));
}

// c[m, n] (+)= sum over k of a[m, k] b[k, n]. Lanes run along n, which is rounded up to whole vectors.
template <typename A>
struct Multiply {
  i64 m, n, depth;
  const A* a;
  i64 a_stride, a_step;  // along m and along k
  const A* b;
  i64 b_pitch;
  A* c;
  i64 c_pitch;
  bool accumulate;
  Product product = Product::plain;
};

template <typename A>
void multiply(const Multiply<A>& job);

// multiply() for one tile's rows of a, with a unit step. Meanwhile it prefetches the same stretch of `next`.
void multiply_and_prefetch(const Multiply<float>& job, const Block& next);

// The rows that dots() serves in one pass over b.
inline constexpr int kDotRows = kRegisters >= 32 ? 6 : kRegisters >= 16 ? 3 : 1;

// c[m, n] = sum over k of a[m, k] b[n, k]. Lanes run along k, so b is read in place, in its own dtype:
// this is the product for a few rows against a matrix that is used once. The rows of a are zero-padded to
// whole vectors, b has a unit step, and the rows of c have room for n rounded up to 4.
template <typename A>
struct Dots {
  i64 m, n, depth;
  const A* a;
  i64 a_pitch;
  Block b;
  A* c;
  i64 c_pitch;
  i64 prefetch;  // how many bytes ahead of each read of b to prefetch
  Product product = Product::plain;
};

template <typename A>
void dots(const Dots<A>& job);

// The depth that gemm() packs at a time.
template <typename A>
inline constexpr i64 kSlabDepth = (kRegisters >= 32 ? 2048 : 1024) / sizeof(A);

// left[m, depth] times the transpose of right[n, depth].
template <typename A>
struct Gemm {
  // Fills `to` from `count` rows of an operand, starting at `row`, and `depth` values, starting at `k`.
  using Loader = c10::function_ref<void(i64 row, i64 count, i64 k, i64 depth, A* to, i64 pitch)>;

  // The epilogue. It is given finished sums of part of one row, which it may overwrite. Each element is handed over
  // once.
  using Finish = c10::function_ref<void(i64 row, i64 column, i64 count, A* sums)>;

  i64 m, n, depth;
  Loader load_left;   // to[r * pitch + k]
  Loader load_right;  // to[k * pitch + r], zero-padded to a whole vector
  Finish finish;
  Product product = Product::plain;

  // For a right operand that is cheaper to read in wide pieces: one call of load_right fills several panels, which are
  // kSlabDepth times the pitch apart. It then starts at a multiple of 64.
  bool whole_slabs = false;
};

template <typename A>
void gemm(const Gemm<A>& job);

// The driver for few rows, which is bound by reading the right operand: each thread streams its share of the n
// columns once. compute(column, count, sums, pitch) fills a stretch of them, with room up to a multiple of 4.
template <typename A>
void stream_columns(i64 m, i64 n, i64 depth, c10::function_ref<void(i64, i64, A*, i64)> compute,
                    typename Gemm<A>::Finish finish);

// How far ahead a kernel that streams a matrix from memory prefetches it.
inline constexpr i64 kPrefetchBytes = 1536;

// Calls body(rows, column, spacing) for four of the n rows at a time: rows column + j spacing, with the last row
// repeated past the end. Each is from its own quarter of the matrix, because four long sequential streams get more
// bandwidth from memory than one.
template <typename T, typename Body>
BT_FN void for_four_streams(const T* data, i64 stride, i64 n, Body&& body) {
  const i64 quarter = ceil_div(n, 4);
  for (i64 column = 0; column < quarter; ++column) {
    const T* rows[4];
    for (int j = 0; j < 4; ++j) rows[j] = data + min(column + j * quarter, n - 1) * stride;
    body(rows, column, quarter);
  }
}

// The driver that suits two matrices in memory. They may have any strides and floating dtypes, and the right one
// int8.
template <typename A>
void gemm(i64 m, i64 n, i64 depth, const Block& left, const Block& right, typename Gemm<A>::Finish finish);

}  // namespace bt::cpu::BT_ISA
