// A context switch that saves only the callee-saved registers: swapcontext's system call would cost a hundred
// times more.
#pragma once
#include <cstddef>

// Suspends the caller into *from, and resumes `to`.
extern "C" void bt_switch_fiber(void** from, void* to);

namespace bt::gpu {

// A context that starts at `body`, which must never return.
void* make_fiber(void* stack, std::size_t bytes, void (*body)());

}  // namespace bt::gpu
