#pragma once
#include <string>
#include <string_view>

#include "gpu/kernel.h"

namespace bt::gpu {

// The text of a header, by its path below csrc; empty for one that Metal does not read. The build generates
// this.
std::string_view embedded_header(std::string_view path);

// The Metal source of one kernel: its headers, inlined, and an entry point named `entry` whose buffers are
// the params, the kernel's pointers, the index of the dispatch's first block and, optionally, torch's error
// log.
std::string metal_source(const Kernel& kernel, bool error_log);

}  // namespace bt::gpu
