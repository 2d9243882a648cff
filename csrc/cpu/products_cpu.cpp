// The register-tiled products of cpu/gemm.h.
#include "cpu/gemm.h"
#include "cpu/lanes.h"

namespace bt::cpu::BT_ISA {
namespace {

template <Product kProduct, typename A>
BT_FN Vec<A> multiply_add(Vec<A> a, Vec<A> b, Vec<A> sum) {
#if defined(CPU_CAPABILITY_AVX512)
  if constexpr (kProduct == Product::bf16_pairs) {
    // const Tensor& assembly, so that the rest of the AVX-512 build does not require the extension.
    __m512 total = sum;
    asm("vdpbf16ps %2, %1, %0" : "+v"(total) : "v"(__m512(a)), "v"(__m512(b)));
    return total;
  }
#endif
  return at::vec::fmadd(a, b, sum);
}

template <int kRows, int kVectors, Product kProduct, bool kPrefetches = false, typename A>
__attribute__((noinline)) void multiply_tile(const Multiply<A>& job, const A* a, const A* b, A* c,
                                             const Block* next = nullptr) {
  const i64 a_stride = job.a_stride, a_step = job.a_step, b_pitch = job.b_pitch, c_pitch = job.c_pitch;
  Vec<A> sum[kRows * kVectors];
  BT_UNROLLED
  for (int i = 0; i < kRows * kVectors; ++i) sum[i] = Vec<A>(0);
  const auto step = [&]() BT_INLINE {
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
    a += a_step;
    b += b_pitch;
  };
  i64 k = job.depth;
  if constexpr (kPrefetches) {
    constexpr int kRun = 16;
    const char* ahead = static_cast<const char*>(next->data);
    const i64 size = size_of(next->dtype), row_bytes = next->stride * size;
    for (; k >= kRun; k -= kRun, ahead += kRun * size) {
      BT_UNROLLED
      for (int r = 0; r < kRows; ++r) __builtin_prefetch(ahead + r * row_bytes, 0, 2);
      for (int i = 0; i < kRun; ++i) step();
    }
  }
  for (; k > 0; --k) step();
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

// kRows rows of a against four rows of b, whose results lie `spacing`.
template <int kRows, Product kProduct, typename T, typename A>
BT_FN void dot_tile(const Dots<A>& job, const A* a, const T* const* b, A* c, i64 spacing) {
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
      for (int r = 0; r < kRows; ++r) sum[r * 4 + j] = multiply_add<kProduct>(left[r], right, sum[r * 4 + j]);
    }
  };
  constexpr int kCacheLine = 64 / sizeof(T);
  i64 k = 0;
  for (; k + kCacheLine <= job.depth; k += kCacheLine) {
    BT_UNROLLED
    for (int j = 0; j < 4; ++j) __builtin_prefetch(reinterpret_cast<const char*>(b[j] + k) + prefetch);
    BT_UNROLLED
    for (int i = 0; i < kCacheLine; i += kLanes<A>) step(k + i, Full{});
  }
  for (; k < job.depth; k += kLanes<A>) step(k, int(min<i64>(kLanes<A>, job.depth - k)));
  BT_UNROLLED
  for (int r = 0; r < kRows; ++r) {
    A totals[4];
    sum_lanes4(sum + r * 4, totals);
    for (int j = 0; j < 4; ++j) c[r * job.c_pitch + j * spacing] = totals[j];
  }
}

template <Product kProduct, typename T, typename A>
void dot_tiles(const Dots<A>& job) {
  const i64 height = ceil_div(job.m, ceil_div(job.m, kDotRows));
  for_four_streams(static_cast<const T*>(job.b.data), job.b.stride, job.n,
                   [&](const T* const* b, i64 column, i64 spacing) BT_INLINE {
                     for (i64 row = 0; row < job.m; row += height) {
                       with_constant<kDotRows>(min(height, job.m - row), [&](auto rows) BT_INLINE {
                         dot_tile<rows.value, kProduct>(job, job.a + row * job.a_pitch, b,
                                                        job.c + row * job.c_pitch + column, spacing);
                       });
                     }
                   });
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

void multiply_and_prefetch(const Multiply<float>& job, const Block& next) {
  if (job.m < kTileRows) return multiply(job);
  with_constant<kTileVectors>(ceil_div(job.n, kLanes<float>), [&](auto vectors) {
    multiply_tile<kTileRows, vectors.value, Product::plain, true>(job, job.a, job.b, job.c, &next);
  });
  Multiply<float> rest = job;
  rest.n -= kPanelWidth<float>;
  rest.b += kPanelWidth<float>;
  rest.c += kPanelWidth<float>;
  multiply(rest);
}

template <typename A>
void dots(const Dots<A>& job) {
#if defined(CPU_CAPABILITY_AVX512)
  if constexpr (std::is_same_v<A, float>) {
    if (job.product == Product::bf16_pairs) return dot_tiles<Product::bf16_pairs, float>(job);
  }
#endif
  with_readable_type<A>(job.b.dtype, [&]<typename T>(T) { dot_tiles<Product::plain, T>(job); });
}

template void multiply(const Multiply<float>&);
template void multiply(const Multiply<double>&);
template void dots(const Dots<float>&);
template void dots(const Dots<double>&);

}  // namespace bt::cpu::BT_ISA
