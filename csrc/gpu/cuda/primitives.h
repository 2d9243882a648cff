// gpu/host_primitives.h for CUDA, and the entry point that serves every kernel. No torch header is read here.
#pragma once
#include <cstdio>

#include "common/portable.h"
#include "gpu/entries.h"

// Declared by <cassert> only when NDEBUG is not set.
extern "C" __host__ __device__ void __assert_fail(const char*, const char*, unsigned, const char*) noexcept;

namespace bt::gpu {

struct Place {
  i64 block;
  int rank;
};

typedef uint4 Words;

BT_FN void barrier() { __syncthreads(); }
BT_FN void warp_barrier() { __syncwarp(); }
BT_FN u32 shuffle_bits(u32 value, int lane) { return __shfl_sync(0xffffffffu, value, lane); }
BT_FN u32 shuffle_bits_xor(u32 value, int mask) { return __shfl_xor_sync(0xffffffffu, value, mask); }
BT_FN int warp_uniform(int value) { return __shfl_sync(0xffffffffu, value, 0); }
// ptxas sees through an empty asm, but moves nothing across a shuffle.
BT_FN int afresh(int value) { return __shfl_xor_sync(0xffffffffu, value, 0); }
BT_FN u32 shared_add(u32* target, u32 value) { return atomicAdd(target, value); }
BT_FN void global_add(float* target, float value) { atomicAdd(target, value); }
BT_FN void touch(const void*, int) {}

BT_FN void global_add_pair(float* target, float first, float second) {
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1202
  atomicAdd(reinterpret_cast<float2*>(target), make_float2(first, second));
#else
  atomicAdd(target, first);
  atomicAdd(target + 1, second);
#endif
}

inline __device__ __noinline__ void report(Place, const char* message, i64 value) {
  printf("%s%lld\n", message, static_cast<long long>(value));
  __assert_fail(message, __FILE__, __LINE__, __func__);
}

// Without a number, ptxas may spill a few registers to fit one more block. The smaller multiprocessors hold 16 blocks,
// and 1024 threads.
template <typename K>
constexpr int resident_blocks() {
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
  constexpr int most = 32;
#else
  constexpr int most = K::kThreads > 64 ? 1024 / K::kThreads : 16;
#endif
  if constexpr (requires { K::kResidentBlocks; }) {
    return K::kResidentBlocks < most ? K::kResidentBlocks : most;
  } else {
    return 1;
  }
}

// __grid_constant__ lets a kernel index its params at run time without a copy in local memory.
template <typename K, typename... Elements>
__global__ void __launch_bounds__(K::kThreads, resident_blocks<K>())
    entry(const __grid_constant__ typename K::Params p, Elements*... buffers) {
  extern __shared__ Words shared[];
  K::run(Place{blockIdx.x, int(threadIdx.x)}, *reinterpret_cast<typename K::Shared*>(shared), p, buffers...);
}

template <typename K, typename Run>
struct EntryOf;

template <typename K, typename... Elements>
struct EntryOf<K, void(Place, typename K::Shared&, const typename K::Params&, Elements*...)> {
  static const void* address() { return reinterpret_cast<const void*>(&entry<K, Elements...>); }
};

}  // namespace bt::gpu

#define BT_KERNEL(...) BT_ENTRY(#__VA_ARGS__, EntryOf<__VA_ARGS__, decltype(__VA_ARGS__::run)>::address())
