#include "cpu/gemm.h"

namespace bt::cpu::BT_ISA {
namespace {

// Calls body(integral_constant<n>) for a run-time n from 1 to kMost.
template <int kMost, typename Body>
BT_FN void with_constant(i64 n, Body&& body) {
  if constexpr (kMost > 1) {
    if (n < kMost) return with_constant<kMost - 1>(n, body);
  }
  body(std::integral_constant<int, kMost>{});
}

template <Product kProduct, typename A>
BT_FN Vec<A> multiply_add(Vec<A> a, Vec<A> b, Vec<A> sum) {
#if defined(CPU_CAPABILITY_AVX512)
  if constexpr (kProduct == Product::bf16_pairs) {
    // In assembly, so that the rest of the AVX-512 build does not require the extension.
    __m512 total = sum;
    asm("vdpbf16ps %2, %1, %0" : "+v"(total) : "v"(__m512(a)), "v"(__m512(b)));
    return total;
  }
#endif
  return at::vec::fmadd(a, b, sum);
}

template <int kRows, int kVectors, Product kProduct, typename A>
__attribute__((noinline)) void multiply_tile(const Multiply<A>& job, const A* a, const A* b, A* c) {
  const i64 a_stride = job.a_stride, a_step = job.a_step, b_pitch = job.b_pitch, c_pitch = job.c_pitch;
  Vec<A> sum[kRows * kVectors];
  BT_UNROLLED
  for (int i = 0; i < kRows * kVectors; ++i) sum[i] = Vec<A>(0);
  for (i64 k = job.depth; k > 0; --k, a += a_step, b += b_pitch) {
    Vec<A> right[kVectors];
    BT_UNROLLED
    for (int v = 0; v < kVectors; ++v) right[v] = load(b + v * kLanes<A>);
    BT_UNROLLED
    for (int r = 0; r < kRows; ++r) {
      const Vec<A> left(a[r * a_stride]);
      BT_UNROLLED
      for (int v = 0; v < kVectors; ++v) {
        sum[r * kVectors + v] = multiply_add<kProduct>(left, right[v], sum[r * kVectors + v]);
      }
    }
  }
  // Adding c last, instead of starting from it, makes a long product a sum of short ones.
  const bool accumulate = job.accumulate;
  BT_UNROLLED
  for (int i = 0; i < kRows * kVectors; ++i) {
    A* target = c + i / kVectors * c_pitch + i % kVectors * kLanes<A>;
    store(target, accumulate ? sum[i] + load(target) : sum[i]);
  }
}

template <Product kProduct, typename A>
void multiply_tiles(const Multiply<A>& job) {
  for (i64 column = 0; column < job.n; column += kPanelWidth<A>) {
    with_constant<kTileVectors>(ceil_div(job.n - column, kLanes<A>), [&](auto vectors) {
      for (i64 row = 0; row < job.m; row += kTileRows) {
        with_constant<kTileRows>(job.m - row, [&](auto rows) {
          multiply_tile<rows.value, vectors.value, kProduct>(job, job.a + row * job.a_stride, job.b + column,
                                                             job.c + row * job.c_pitch + column);
        });
      }
    });
  }
}

// kRows rows of a against four rows of b.
template <int kRows, typename T, typename A>
BT_FN void dot_tile(const Dots<A>& job, const A* a, const T* const* b, A* c) {
  const i64 a_pitch = job.a_pitch, prefetch = job.prefetch;
  Vec<A> sum[kRows * 4];
  BT_UNROLLED
  for (int i = 0; i < kRows * 4; ++i) sum[i] = Vec<A>(0);
  const auto step = [&](i64 k, auto count) BT_INLINE {
    Vec<A> left[kRows];
    BT_UNROLLED
    for (int r = 0; r < kRows; ++r) left[r] = load(a + r * a_pitch + k);
    BT_UNROLLED
    for (int j = 0; j < 4; ++j) {
      const Vec<A> right = load(b[j] + k, count);
      BT_UNROLLED
      for (int r = 0; r < kRows; ++r) sum[r * 4 + j] = at::vec::fmadd(left[r], right, sum[r * 4 + j]);
    }
  };
  constexpr int kLine = 64 / sizeof(T);
  i64 k = 0;
  for (; k + kLine <= job.depth; k += kLine) {
    BT_UNROLLED
    for (int j = 0; j < 4; ++j) __builtin_prefetch(reinterpret_cast<const char*>(b[j] + k) + prefetch);
    BT_UNROLLED
    for (int i = 0; i < kLine; i += kLanes<A>) step(k + i, Full{});
  }
  for (; k < job.depth; k += kLanes<A>) step(k, int(lesser<i64>(kLanes<A>, job.depth - k)));
  BT_UNROLLED
  for (int r = 0; r < kRows; ++r) sum_lanes4(sum + r * 4, c + r * job.c_pitch);
}

}  // namespace

template <typename A>
void multiply(const Multiply<A>& job) {
#if defined(CPU_CAPABILITY_AVX512)
  if constexpr (std::is_same_v<A, float>) {
    if (job.product == Product::bf16_pairs) return multiply_tiles<Product::bf16_pairs>(job);
  }
#endif
  multiply_tiles<Product::plain>(job);
}

template <typename A>
void dots(const Dots<A>& job) {
  with_storage_type<A>(job.b.dtype, [&]<typename T>(T) {
    for (i64 column = 0; column < job.n; column += 4) {
      const T* b[4];  // past the end, the last row again
      for (int j = 0; j < 4; ++j) {
        b[j] = static_cast<const T*>(job.b.data) + lesser(column + j, job.n - 1) * job.b.stride;
      }
      for (i64 row = 0; row < job.m; row += kDotRows) {
        with_constant<kDotRows>(job.m - row, [&](auto rows) BT_INLINE {
          dot_tile<rows.value>(job, job.a + row * job.a_pitch, b, job.c + row * job.c_pitch + column);
        });
      }
    }
  });
}

// A task owns a block of the result. For each slab of the depth it packs its panels of the right operand,
// which stay in L2, and runs one tile's rows of the left operand at a time across them from L1.
template <typename A>
void gemm(const Gemm<A>& job) {
  constexpr i64 kPanel = kPanelWidth<A>, kSlab = 256, kMostRows = 64 * kTileRows;
  constexpr i64 kMostColumns = kRegisters >= 32 ? 256 : 128;
  if (job.m == 0 || job.n == 0) return;

  // Shrink the blocks until every thread has several, columns first: rows share the cost of packing.
  const i64 wanted = thread_count() > 1 ? 4 * thread_count() : 1;
  i64 height = round_up(ceil_div(job.m, ceil_div(job.m, kMostRows)), kTileRows), width = kMostColumns;
  const auto tasks = [&] { return ceil_div(job.m, height) * ceil_div(job.n, width); };
  while (tasks() < wanted && width > greater<i64>(kPanel, 64)) width /= 2;
  while (tasks() < thread_count() && height > 4 * kTileRows) height = round_up(height / 2, kTileRows);
  const i64 row_blocks = ceil_div(job.m, height);

  parallel_tasks(tasks(), height * width * job.depth / 16, [&](i64 task) {
    const i64 top = task % row_blocks * height, rows = lesser(height, job.m - top);
    const i64 first = task / row_blocks * width, columns = lesser(width, job.n - first);
    const Scratch<A> sums(height * width), panels(kSlab * width), left(kTileRows * kSlab);
    if (job.depth == 0) fill<A>(sums, rows * width, 0);
    for (i64 k = 0; k < job.depth; k += kSlab) {
      const i64 depth = lesser(kSlab, job.depth - k);
      for (i64 j = 0; j < columns; j += kPanel) {
        job.load_right(first + j, lesser(kPanel, columns - j), k, depth, panels + j * kSlab, kPanel);
      }
      for (i64 i = 0; i < rows; i += kTileRows) {
        const i64 m = lesser<i64>(kTileRows, rows - i);
        job.load_left(top + i, m, k, depth, left, kSlab);
        for (i64 j = 0; j < columns; j += kPanel) {
          multiply<A>({m, lesser(kPanel, columns - j), depth, left, kSlab, 1, panels + j * kSlab, kPanel,
                       sums + i * width + j, width, k > 0, job.product});
        }
      }
    }
    for (i64 i = 0; i < rows; ++i) job.finish(top + i, first, columns, sums + i * width);
  });
}

template void multiply(const Multiply<float>&);
template void multiply(const Multiply<double>&);
template void dots(const Dots<float>&);
template void dots(const Dots<double>&);
template void gemm(const Gemm<float>&);
template void gemm(const Gemm<double>&);

}  // namespace bt::cpu::BT_ISA
