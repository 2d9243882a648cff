// State that Python reads and sets through torch.ops._brotensor.
#pragma once
#include <ATen/core/Tensor.h>

#include <string>

#include "common/export.h"

namespace bt {

// Whether to hand the work to ATen. That is `faster`, unless a test has forced the route.
bool use_aten(bool faster);

// The compute capability of the card that holds a tensor, such as 90, or 0 if that is no CUDA card. It says which of
// ATen's kernels there are.
int cuda_capability(const at::Tensor& t);
// Installs the source of that answer for a device type: the CUDA back end, or in tests the emulator, for the CPU.
using CapabilityOf = int(c10::DeviceIndex);
BT_EXPORT void set_cuda_capability(c10::DeviceType device, CapabilityOf* source);

// Why this thread's current call is about to run its reference, if a back end gave it up.
std::string& fallback_cause();

}  // namespace bt
