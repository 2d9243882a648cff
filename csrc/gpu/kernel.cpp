#include "gpu/kernel.h"

#include <utility>

namespace bt::gpu {
namespace {

std::vector<const Kernel*>& kernels() {
  static std::vector<const Kernel*> list;
  return list;
}

}  // namespace

Kernel::Kernel(const char* name, const char* file, int threads, int params_bytes, int shared_bytes, DType fragments,
               std::vector<BufferType> buffers)
    : name(name),
      file(file),
      threads(threads),
      params_bytes(params_bytes),
      shared_bytes(shared_bytes),
      fragments(fragments),
      buffers(std::move(buffers)) {
  kernels().push_back(this);
}

const std::vector<const Kernel*>& all_kernels() { return kernels(); }

}  // namespace bt::gpu
