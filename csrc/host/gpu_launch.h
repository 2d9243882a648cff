// Launches a kernel on whichever back end serves its tensors' device.
#pragma once
#include <ATen/core/Tensor.h>

#include <stdexcept>

#include "common/export.h"
#include "gpu/kernel.h"
#include "host/tensors.h"

namespace bt::gpu {

struct Launch {
  const Kernel& kernel;
  i64 blocks;
  const void* params;
  c10::ArrayRef<const at::Tensor*> tensors;  // null for one that is absent or empty

  // Some tensor of the launch, for its device.
  BT_EXPORT const at::Tensor& any_tensor() const;
  // The address of tensor i, on a device that has addresses.
  BT_EXPORT void* address(size_t i) const;
};

struct Backend {
  void (*launch)(const Launch&);
  int shared_bytes;  // the most that a block may have
  bool may_wait;     // for a result. CUDA may not, as it may be capturing a graph.
};

// The emulator takes over CPU tensors in this way; null gives them back.
BT_EXPORT void set_backend(c10::DeviceType device, const Backend* backend);
bool has_backend(c10::DeviceType device);
BT_EXPORT void submit(const Launch& launch);

// Thrown by a back end that cannot build a kernel, before anything is written. The op then runs its
// reference.
struct BT_EXPORT KernelUnavailable : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <typename K, typename... Tensors>
void launch(i64 blocks, const typename K::Params& p, const Tensors&... tensors) {
  static_assert(sizeof...(Tensors) == Signature<decltype(K::run)>::kBuffers, "one tensor per pointer of run()");
  if (blocks > 0) submit({Listed<K>::kernel, blocks, &p, {present(tensors)...}});
}

// Whether the GPU that holds this tensor has the shared memory for a kernel. One that needs more than Metal has must
// have another to stand in for it.
bool has_room_for(int shared_bytes, const at::Tensor& on);

template <typename K>
bool has_room_for(const at::Tensor& on) {
  return has_room_for(sizeof(typename K::Shared), on);
}

// Calls body(T{}) with the storage type of a dtype that GPUs take.
template <typename Body>
void with_storage_type(DType dtype, Body&& body) {
  if (dtype == kF32) {
    body(float{});
  } else if (dtype == kF16) {
    body(f16{});
  } else {
    body(bf16{});
  }
}

// The same for the two half types. It does nothing for another.
template <typename Body>
void with_half_type(DType dtype, Body&& body) {
  if (dtype == kF16) body(f16{});
  if (dtype == kBF16) body(bf16{});
}

}  // namespace bt::gpu
