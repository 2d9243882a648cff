// What the emulator's primitives ask of the machine, from the lane that is running.
#pragma once
#include "common/operand.h"

namespace bt::gpu::emulator {

constexpr int kMaxThreads = 256, kLanes = 32;

int running_rank();

// The kFragments of the kernel that is running.
DType declared_fragments();

// Ends the launch with an error.
void fault(const char* what);

// Waits for the whole warp, and has `operation` run once, on every lane's `operands`.
using WarpOperation = void(void* const* operands);
void together(WarpOperation* operation, void* operands);

// The distance from the start of the block's shared memory. It is a fault to be outside that, or misaligned.
int shared_offset(const void* address, int bytes);

// The same check for global memory.
void check_global(const void* address, int bytes);

// Forgets the copies of the block before.
void reset_copies();

}  // namespace bt::gpu::emulator
