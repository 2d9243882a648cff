// Counts what a kernel's memory accesses would cost on an NVIDIA GPU.
#pragma once
#include <map>
#include <string>

#include "common/portable.h"

namespace bt::gpu::emulator {

struct Traffic {
  i64 blocks;
  i64 bytes;           // of global memory, that the lanes asked for
  i64 sectors;         // of 32 bytes, that those accesses reached, counted for each instruction of each warp
  i64 bank_conflicts;  // how many more turns the accesses to shared memory took than they would in distinct banks
};

// With `blocks`, kernels are counted and not run.
enum class Counting { off, blocks, accesses };
inline Counting counting = Counting::off;

// By kernel, since the last call.
std::map<std::string, Traffic> take_traffic();

void count_launch(const char* kernel, i64 blocks);

// The n-th accesses that the lanes make from one `site` are one instruction, until the warp next waits.
void count_access(const void* site, int lane, const void* address, int bytes, bool shared);
void end_accesses();

}  // namespace bt::gpu::emulator
