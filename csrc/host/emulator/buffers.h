#pragma once
#include <ATen/core/TensorBase.h>

#include "gpu/emulator/machine.h"

namespace bt::gpu::emulator {

// The bytes from a tensor's first element to its last, which starts at `address`.
inline Buffer extent(const at::TensorBase& t, void* address) {
  i64 last = 0;
  for (i64 d = 0; d < t.dim(); ++d) last += (t.size(d) - 1) * t.stride(d);
  return {address, (last + 1) * t.element_size()};
}

}  // namespace bt::gpu::emulator
