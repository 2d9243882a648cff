// Runs GPU kernels on the host, a fiber to a thread.
#pragma once
#include <set>
#include <string>
#include <vector>

#include "common/portable.h"

namespace bt::gpu::emulator {

struct Buffer {
  void* address = nullptr;
  i64 bytes = 0;
};

struct Grid {
  const char* kernel;
  i64 first_block, blocks;
  int threads;
  const void* params;
  std::vector<Buffer> buffers;
};

// Throws std::runtime_error for a fault in the kernel, and, after the last block, for what a kernel reported.
void run(const Grid& grid);

// Blocks, warps and lanes run in rising order, or all in falling order.
void set_reversed(bool reversed);

// Whose matrix instructions the GPU has. An `unknown` one runs Metal's code, but holds its matrices in other lanes.
enum class Matrices { nvidia, apple, unknown };
void set_matrices(Matrices kind);

// The kernels that have run since the last call.
std::set<std::string> take_launched();

}  // namespace bt::gpu::emulator
