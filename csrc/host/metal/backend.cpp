// The Metal launcher. It is plain C++ on torch's own classes, which tests replace with a mock.
#include "host/metal/backend.h"

#include <ATen/native/mps/MetalShaderLibrary.h>

#include <memory>
#include <mutex>
#include <unordered_map>

#include "gpu/metal/source.h"

#if __has_include(<c10/metal/error.h>)
#include <c10/metal/error.h>
static_assert(sizeof(c10::metal::ErrorMessages) == 4 + 30 * 512 && offsetof(c10::metal::ErrorMessage, message) == 256,
              "ErrorLog in gpu/metal/primitives.h no longer matches torch's");
#endif

namespace bt::gpu {
namespace {

using at::native::mps::DynamicMetalShaderLibrary;
using at::native::mps::MetalKernelFunction;

template <typename Function>
constexpr bool kHasErrorLog = requires(Function& f) { f.setErrorBufferIndex(0u); };

// A grid counts its threads in 32 bits.
constexpr i64 kMaxThreads = i64(1) << 30;

struct Compiled {
  std::unique_ptr<DynamicMetalShaderLibrary> library;
  std::shared_ptr<MetalKernelFunction> function;
  std::string failure;
};

Compiled compile(const Kernel& kernel) {
  Compiled result;
  try {
    result.library =
        std::make_unique<DynamicMetalShaderLibrary>(metal_source(kernel, kHasErrorLog<MetalKernelFunction>));
    result.function = result.library->getKernelFunction("entry");
    const auto width = result.function->getThreadExecutionWidth(),
               maximum = result.function->getMaxThreadsPerThreadgroup();
    TORCH_CHECK(width == 32, "this GPU's SIMD groups have ", width, " threads, not 32");
    TORCH_CHECK(maximum >= uint64_t(kernel.threads), "this GPU runs it with at most ", maximum, " threads, not ",
                kernel.threads);
  } catch (const c10::Error& error) {
    result.failure = std::string("Metal could not build ") + kernel.name + ": " + error.what_without_backtrace();
  }
  return result;
}

template <typename Function>
void encode(Function& function, const Launch& launch, i64 first_block, i64 blocks) {
  function.startEncoding();
  unsigned index = 0;
  function.setArg(index++, launch.params, launch.kernel.params_bytes);
  // setArg applies the storage offset. Every buffer must be bound, even one that the kernel will not touch.
  for (const at::Tensor* tensor : launch.tensors) {
    function.setArg(index++, static_cast<const at::TensorBase&>(tensor ? *tensor : launch.any_tensor()));
  }
  function.setArg(index++, &first_block, sizeof first_block);
  if constexpr (kHasErrorLog<Function>) function.setErrorBufferIndex(index);
  function.dispatch(uint64_t(blocks * launch.kernel.threads), uint64_t(launch.kernel.threads));
}

void launch_on_metal(const Launch& launch) {
  // torch's classes have no lock. The cache is never destroyed: Metal may be gone by then.
  static std::mutex mutex;
  static auto& cache = *new std::unordered_map<const Kernel*, Compiled>;
  const std::lock_guard lock(mutex);
  auto found = cache.find(&launch.kernel);
  if (found == cache.end()) found = cache.emplace(&launch.kernel, compile(launch.kernel)).first;
  if (!found->second.failure.empty()) throw KernelUnavailable(found->second.failure);

  MetalKernelFunction& function = *found->second.function;
  const i64 maximum = kMaxThreads / launch.kernel.threads;
  function.runCommandBlock([&] {
    for (i64 first = 0; first < launch.blocks; first += maximum)
      encode(function, launch, first, min(maximum, launch.blocks - first));
  });
}

}  // namespace

const Backend kMetal = {.launch = launch_on_metal, .shared_bytes = kMetalSharedBytes, .may_wait = true};

#if defined(BT_WITH_MPS)
static const bool installed = (set_backend(c10::DeviceType::MPS, &kMetal), true);
#endif

}  // namespace bt::gpu
