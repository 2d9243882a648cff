#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

#include "gpu/entries.h"
#include "host/gpu_launch.h"
#include "host/settings.h"

namespace bt::gpu {
namespace {

constexpr int kSharedBytesUnasked = 48 << 10;

void launch_on_cuda(const Launch& launch) {
  const c10::cuda::CUDAGuard guard(launch.any_tensor().device());
  void* addresses[31];
  void* arguments[32] = {const_cast<void*>(launch.params)};
  for (size_t i = 0; i < launch.tensors.size(); ++i) {
    addresses[i] = launch.address(i);
    arguments[i + 1] = &addresses[i];
  }
  const void* function = Entry::find(launch.kernel.name);
  const int shared_bytes = launch.kernel.shared_bytes;
  if (shared_bytes > kSharedBytesUnasked)
    C10_CUDA_CHECK(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
  C10_CUDA_CHECK(cudaLaunchKernel(function, dim3(unsigned(launch.blocks)), dim3(launch.kernel.threads), arguments,
                                  shared_bytes, c10::cuda::getCurrentCUDAStream()));
}

constexpr Backend kCuda = {.launch = launch_on_cuda, .shared_bytes = kMaxSharedBytes, .may_wait = false};

int capability_of(c10::DeviceIndex device) {
  int major = 0, minor = 0;
  C10_CUDA_CHECK(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device));
  C10_CUDA_CHECK(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device));
  return 10 * major + minor;
}

const bool installed = [] {
  set_backend(c10::DeviceType::CUDA, &kCuda);
  set_cuda_capability(c10::DeviceType::CUDA, capability_of);
  return true;
}();

std::vector<std::string> missing_kernels() {
  std::vector<std::string> names;
  for (const Kernel* kernel : all_kernels()) {
    if (!Entry::find(kernel->name)) names.push_back(kernel->name);
  }
  return names;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(_brotensor, m) { m.def("kernels_missing_from_cuda() -> str[]", missing_kernels); }

}  // namespace bt::gpu
