// The CPU's limits, with none of the pack's code. Built for the machine that it runs on.
#include <omp.h>

#include <cstdint>

#if defined(__AVX512F__)
constexpr int kBytes = 64;
#elif defined(__AVX__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif
typedef float Vector __attribute__((vector_size(kBytes), aligned(4)));

// Reads a buffer, each thread its share as four streams.
extern "C" float stream(const char* data, int64_t bytes, int threads) {
  float total = 0;
#pragma omp parallel num_threads(threads) reduction(+ : total)
  {
    const int64_t length = bytes / threads / 4 / 64 * 64;
    const char* first = data + omp_get_thread_num() * 4 * length;
    Vector sums[4] = {};
    for (int64_t i = 0; i < length; i += kBytes) {
#pragma GCC unroll 4
      for (int s = 0; s < 4; ++s) {
        __builtin_prefetch(first + s * length + i + 1536);
        sums[s] += *reinterpret_cast<const Vector*>(first + s * length + i);
      }
    }
    total += (sums[0] + sums[1] + sums[2] + sums[3])[0];
  }
  return total;
}

constexpr int kChains = kBytes == 32 ? 12 : 24;

// Each lane takes kPacked products an instruction: one of float32, two of bfloat16 or four of int8.
template <int kPacked>
static void run_chains(int64_t turns) {
  volatile float seed = 0.5f;
  const Vector factor = Vector{} + seed;
  Vector sums[kChains];
#pragma GCC unroll 24
  for (int i = 0; i < kChains; ++i) sums[i] = Vector{} + seed;
  for (int64_t turn = 0; turn < turns; ++turn) {
#pragma GCC unroll 24
    for (int i = 0; i < kChains; ++i) {
      Vector sum = kPacked > 1 ? sums[i] : sums[i] * factor + factor;
#if defined(__AVX512BF16__)
      if (kPacked == 2) asm("vdpbf16ps %1, %1, %0" : "+v"(sum) : "v"(factor));
#endif
#if defined(__AVX512VNNI__)
      if (kPacked == 4) asm("vpdpbusd %1, %1, %0" : "+v"(sum) : "v"(factor));
#endif
      sums[i] = sum;
    }
  }
#pragma GCC unroll 24
  for (int i = 0; i < kChains; ++i) seed = sums[i][0];
}

// Runs independent multiply-adds from registers, and returns how many operations that was. Without an instruction for
// bfloat16 its rate is float32's; without one for int8, four products are taken to cost one float32 multiply-add.
extern "C" double multiply(int64_t turns, int threads, int packed) {
  auto run = run_chains<1>;
#if defined(__AVX512BF16__)
  if (packed == 2) run = run_chains<2>;
#else
  if (packed == 2) packed = 1;
#endif
#if defined(__AVX512VNNI__)
  if (packed == 4) run = run_chains<4>;
#endif
#pragma omp parallel num_threads(threads)
  run(turns);
  return double(turns) * threads * kChains * (kBytes / 4) * 2 * packed;
}
