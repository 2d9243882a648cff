#include "host/gpu_launch.h"

#include <algorithm>
#include <atomic>

namespace bt::gpu {
namespace {

constinit std::atomic<Backend*> backends[c10::COMPILE_TIME_MAX_DEVICE_TYPES] = {};

}  // namespace

const at::Tensor& Launch::any_tensor() const {
  const auto found = std::find_if(tensors.begin(), tensors.end(), [](const at::Tensor* t) { return t; });
  TORCH_INTERNAL_ASSERT(found != tensors.end(), kernel.name, " was launched on empty tensors");
  return **found;
}

void* Launch::address(size_t i) const {
  if (!tensors[i]) return nullptr;
  return kernel.buffers[i].written ? tensors[i]->mutable_data_ptr() : const_cast<void*>(tensors[i]->const_data_ptr());
}

void set_backend(c10::DeviceType device, Backend* backend) { backends[int(device)] = backend; }

bool has_backend(c10::DeviceType device) { return backends[int(device)] != nullptr; }

void submit(const Launch& launch) {
  TORCH_CHECK(launch.blocks <= INT32_MAX, "brotensor: ", launch.kernel.name, " would need ", launch.blocks,
              " blocks, more than one launch can have");
  backends[int(launch.any_tensor().device().type())].load()(launch);
}

}  // namespace bt::gpu
