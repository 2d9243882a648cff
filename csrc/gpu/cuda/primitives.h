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
BT_FN u32 shared_add(u32* target, u32 value) { return atomicAdd(target, value); }
BT_FN void global_add(float* target, float value) { atomicAdd(target, value); }
BT_FN void touch(const void*, int) {}
BT_FN void touch_tile(const void*, int, int) {}

inline __device__ __noinline__ void report(Place, const char* message, i64 value) {
  printf("%s%lld\n", message, static_cast<long long>(value));
  __assert_fail(message, __FILE__, __LINE__, __func__);
}

// __grid_constant__ lets a kernel index its params at run time without a copy in local memory. Asking for
// one resident block keeps ptxas from spilling a few registers to fit one more.
template <typename K, typename... Elements>
__global__ void __launch_bounds__(K::kThreads, 1)
    entry(const __grid_constant__ typename K::Params p, Elements*... buffers) {
  __shared__ typename K::Shared shared;
  K::run(Place{blockIdx.x, int(threadIdx.x)}, shared, p, buffers...);
}

template <typename K, typename Run>
struct EntryOf;

template <typename K, typename... Elements>
struct EntryOf<K, void(Place, typename K::Shared&, const typename K::Params&, Elements*...)> {
  static const void* address() { return reinterpret_cast<const void*>(&entry<K, Elements...>); }
};

}  // namespace bt::gpu

#define BT_KERNEL(...) BT_ENTRY(#__VA_ARGS__, EntryOf<__VA_ARGS__, decltype(__VA_ARGS__::run)>::address())
