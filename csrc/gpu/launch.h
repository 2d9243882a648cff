// Launches a kernel on whichever back end serves its tensors' device.
#pragma once
#include <ATen/core/Tensor.h>

#include <vector>

#include "core/export.h"
#include "core/tensors.h"
#include "gpu/host_primitives.h"

namespace bt::gpu {

struct BufferType {
  const char* element;  // as kernels spell it
  bool written;
};

// What a back end needs to know about a kernel. Constructing one adds it to all_kernels().
struct BT_EXPORT Kernel {
  Kernel(const char* name, const char* file, int threads, int params_bytes, std::vector<BufferType> buffers);

  const char* name;
  const char* file;
  int threads, params_bytes;
  std::vector<BufferType> buffers;
  const char* text = nullptr;  // of its file, if that is not one of the library's
};

BT_EXPORT const std::vector<const Kernel*>& all_kernels();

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

using Backend = void(const Launch&);

// The emulator takes over CPU tensors in this way; null gives them back.
BT_EXPORT void set_backend(c10::DeviceType device, Backend* backend);
bool has_backend(c10::DeviceType device);
BT_EXPORT void submit(const Launch& launch);

// Thrown by a back end that cannot build a kernel, before anything is written. The op then runs its
// reference.
struct BT_EXPORT KernelUnavailable : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <typename T>
constexpr BufferType buffer_type() {
  using U = std::remove_const_t<T>;
  constexpr const char* name = std::is_void_v<U>          ? "void"
                               : std::is_same_v<U, float> ? "float"
                               : std::is_same_v<U, i64>   ? "i64"
                               : std::is_same_v<U, u8>    ? "u8"
                                                          : nullptr;
  static_assert(name != nullptr, "a kernel's pointers are to void, float, i64 or u8");
  return {name, !std::is_const_v<T>};
}

template <typename Run>
struct Signature;

template <typename Shared, typename Params, typename... Elements>
struct Signature<void(Place, Shared&, const Params&, Elements*...)> {
  static constexpr size_t kBuffers = sizeof...(Elements);

  template <int kThreads>
  static Kernel describe(const char* name, const char* file) {
    static_assert(within_limits<kThreads, Shared, Params, kBuffers>());
    return {name, file, kThreads, sizeof(Params), {buffer_type<Elements>()...}};
  }
};

template <typename K>
struct Listed;

template <typename K, typename... Tensors>
void launch(i64 blocks, const typename K::Params& p, const Tensors&... tensors) {
  static_assert(sizeof...(Tensors) == Signature<decltype(K::run)>::kBuffers, "one tensor per pointer of run()");
  if (blocks > 0) submit({Listed<K>::kernel, blocks, &p, {present(tensors)...}});
}

// Calls body(T{}) with the storage type of a dtype that GPUs take.
template <typename Body>
void with_storage_type(DType dtype, Body&& body) {
  dtype == kF32 ? body(float{}) : dtype == kF16 ? body(f16{}) : body(bf16{});
}

}  // namespace bt::gpu

// Use inside namespace bt::gpu.
#define BT_KERNEL(...)                                                                                  \
  template <>                                                                                           \
  struct Listed<__VA_ARGS__> {                                                                          \
    static inline const Kernel kernel =                                                                 \
        Signature<decltype(__VA_ARGS__::run)>::describe<__VA_ARGS__::kThreads>(#__VA_ARGS__, __FILE__); \
  };
