#include "host/gpu_launch.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>

#include "gpu/layout_check_gpu.h"
#include "host/settings.h"

namespace bt::gpu {
namespace {

constinit std::atomic<const Backend*> backends[c10::COMPILE_TIME_MAX_DEVICE_TYPES] = {};

const Backend& backend_of(const at::Tensor& t) { return *backends[int(t.device().type())].load(); }

// Where the host may not wait for the answer, a wrong layout stops the stream, ahead of the kernel that relies on it.
bool layout_is_right(const Backend& backend, const at::Tensor& on, DType dtype) {
  const at::Tensor faults = allocate(on, {1}, at::kFloat);
  const LayoutCheckParams p = {!backend.may_wait};
  with_storage_type(dtype, [&]<typename T>(T) { backend.launch({Listed<CheckLayout<T>>::kernel, 1, &p, {&faults}}); });
  return !backend.may_wait || *(faults.is_cpu() ? faults : faults.cpu()).const_data_ptr<float>() == 0;
}

void require_known_layout(const Backend& backend, const at::Tensor& on, DType dtype) {
  static std::mutex mutex;
  static std::map<std::tuple<const Backend*, c10::DeviceIndex, DType>, bool> answers;
  const std::lock_guard lock(mutex);
  const std::tuple key = {&backend, on.device().index(), dtype};
  if (!answers.contains(key)) answers.emplace(key, layout_is_right(backend, on, dtype));
  if (!answers[key]) throw KernelUnavailable("this GPU lays out its matrices in an unknown way");
}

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

void set_backend(c10::DeviceType device, const Backend* backend) { backends[int(device)] = backend; }

bool has_backend(c10::DeviceType device) { return backends[int(device)] != nullptr; }

bool has_room_for(int shared_bytes, const at::Tensor& on) {
  return shared_bytes <= kMetalSharedBytes ||
         shared_bytes <= (cuda_capability(on) == 75 ? kTuringSharedBytes : backend_of(on).shared_bytes);
}

void submit(const Launch& launch) {
  TORCH_CHECK(launch.blocks <= INT32_MAX, "brotensor: ", launch.kernel.name, " would need ", launch.blocks,
              " blocks, more than one launch can have");
  const at::Tensor& on = launch.any_tensor();
  TORCH_INTERNAL_ASSERT(has_room_for(launch.kernel.shared_bytes, on), launch.kernel.name,
                        " needs too much shared memory");
  if (launch.kernel.fragments != kAbsent) require_known_layout(backend_of(on), on, launch.kernel.fragments);
  backend_of(on).launch(launch);
}

}  // namespace bt::gpu
