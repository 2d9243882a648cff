// State that Python reads and sets through torch.ops._brotensor.
#pragma once
#include <ATen/core/Tensor.h>

#include <string>

#include "common/export.h"

namespace bt {

// Whether to hand dense work to ATen's vendor library. Tests force each answer; otherwise it is `faster`.
bool use_vendor(bool faster);

// The compute capability of the card that holds a tensor, such as 90, or 0 if that is no CUDA card. It says which of
// ATen's kernels there are.
int cuda_capability(const at::Tensor& t);
// The CUDA back end answers for its devices. The emulator does for the CPU, while tests stand in for those kernels.
using CapabilityOf = int(c10::DeviceIndex);
BT_EXPORT void set_cuda_capability(c10::DeviceType device, CapabilityOf* source);

// Why this thread's current call is about to run its reference, if a back end gave it up.
std::string& fallback_cause();

}  // namespace bt
