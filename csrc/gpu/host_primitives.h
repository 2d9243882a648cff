// The primitives of a GPU back end, as a host compiler sees them. The emulator defines them; launch code
// reads kernels only for their names, constants and signatures. `line` tells one call site from another.
#pragma once
#include "common/export.h"
#include "common/operand.h"

namespace bt::gpu {

// Where a thread runs. Metal has no global thread indices, so every kernel is told.
struct Place {
  i64 block;
  int rank;
};

// What one instruction loads or stores.
struct alignas(16) Words {
  u32 x, y, z, w;
};

// Every thread of the block, or of the warp, must reach the same call. Both order shared memory.
void barrier(int line = __builtin_LINE());
void warp_barrier(int line = __builtin_LINE());

// Another lane's value. All 32 lanes must take part.
u32 shuffle_bits(u32 value, int lane, int line = __builtin_LINE());
u32 shuffle_bits_xor(u32 value, int mask, int line = __builtin_LINE());

// Two hints that save registers, and return the value as it is. `warp_uniform` says that the whole warp has the same
// one, which then needs no register in each lane. What is worked out from a value that is taken `afresh` is not hoisted
// out of a loop, or kept from before it. All 32 lanes must take part in both.
inline int afresh(int value, int line = __builtin_LINE()) { return int(shuffle_bits_xor(u32(value), 0, line)); }
inline int warp_uniform(int value, int line = __builtin_LINE()) { return int(shuffle_bits(u32(value), 0, line)); }

// Relaxed atomics. Metal has the float one for device memory only.
u32 shared_add(u32* target, u32 value);
void global_add(float* target, float value);
void global_add_pair(float* target, float first, float second);  // 8-byte aligned

// Reports a bad index, late. The caller skips the access.
void report(Place at, const char* message, i64 value);

// Announces an access, so that the emulator can check its bounds and alignment. It compiles to nothing on a GPU.
BT_EXPORT void touch(const void* address, int bytes);

// The shared memory that a block may have on Metal, on sm_75, and on every later CUDA card.
constexpr int kMetalSharedBytes = 32 << 10, kTuringSharedBytes = 64 << 10, kMaxSharedBytes = 99 << 10;

template <typename K>
constexpr DType fragments_of() {
  if constexpr (requires { K::kFragments; }) return K::kFragments;
  return kAbsent;
}

// The other limits are Metal's, and bind every back end. Of its 31 buffers, the launcher takes three.
template <int kThreads, typename Shared, typename Params, int kBuffers>
constexpr bool within_limits() {
  static_assert(kThreads <= 256 && kThreads % 32 == 0, "a block is one to eight whole warps");
  static_assert(sizeof(Shared) <= kMaxSharedBytes, "a kernel has at most 99 KB of shared memory");
  static_assert(sizeof(Params) <= 4096, "a kernel has at most 4 KB of params");
  static_assert(kBuffers <= 28, "a kernel has at most 28 buffers");
  return true;
}

}  // namespace bt::gpu
