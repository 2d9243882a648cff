// What a GPU kernel is written against. A kernel is a struct of this form, listed once per instantiation:
//
//   struct Name {
//     typedef NameParams Params;
//     BT_CONST int kThreads = 256;
//     struct Shared { ... };
//     static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL
//     pointers...);
//   };
//   BT_KERNEL(Name)
//
// It may also state, as constants:
//
//   kResidentBlocks   how many of its blocks a multiprocessor should hold at once, which limits its registers
//   kFragments        the DType of its matrix products, if it has any
//
// Each back end supplies the same primitives; gpu/host_primitives.h describes them.
#pragma once
#include "common/operand.h"
#include "gpu/math.h"

#if defined(__METAL_VERSION__)
#include "gpu/metal/primitives.h"
#elif defined(__CUDACC__)
#include "gpu/cuda/primitives.h"
#elif defined(BT_EMULATOR)
#include "gpu/emulator/entry.h"
#else
#include "gpu/kernel.h"
#endif

// BT_ROLLED keeps a loop from being unrolled, and BT_OUT_OF_LINE, in the place of BT_FN, a slow path from being
// inlined.
#if defined(__METAL_VERSION__)
#define BT_ROLLED _Pragma("clang loop unroll(disable)")
#define BT_OUT_OF_LINE inline
#elif defined(__CUDACC__)
#define BT_ROLLED _Pragma("unroll 1")
#define BT_OUT_OF_LINE inline __device__ __noinline__
#else
#define BT_ROLLED
#define BT_OUT_OF_LINE __attribute__((noinline, flatten))
#endif

#define BT_KERNEL_HALVES(Name, ...) \
  BT_KERNEL(Name<f16, __VA_ARGS__>) \
  BT_KERNEL(Name<bf16, __VA_ARGS__>)
#define BT_KERNEL_FLOATS(Name, ...)   \
  BT_KERNEL(Name<float, __VA_ARGS__>) \
  BT_KERNEL_HALVES(Name, __VA_ARGS__)

namespace bt {
namespace gpu {

BT_CONST int kWarp = 32;

BT_FN int lane_of(Place at) { return at.rank & (kWarp - 1); }
BT_FN int warp_of(Place at) { return at.rank >> 5; }

// Returns flat % size, and leaves flat / size in `flat`. Repeated, it splits a flat index into coordinates, the fastest
// first.
BT_FN i64 pop_index(BT_LOCAL i64& flat, i64 size) {
  const i64 rest = fast_div(flat, size), index = flat - rest * size;
  flat = rest;
  return index;
}

// The same in 32 bits, as for a block's number.
BT_FN int pop_index(BT_LOCAL u32& flat, u32 size) {
  const u32 index = flat % size;
  flat /= size;
  return int(index);
}

struct NoShared {
  int unused;
};

}  // namespace gpu
}  // namespace bt
