// How host code sees a GPU kernel: its name, its block size and the types of its buffers.
#pragma once
#include <cstddef>
#include <type_traits>
#include <vector>

#include "common/export.h"
#include "gpu/host_primitives.h"

namespace bt::gpu {

struct BufferType {
  const char* element;  // as kernels spell it
  bool written;
};

// What a back end needs to know about a kernel. Constructing one adds it to all_kernels().
struct BT_EXPORT Kernel {
  Kernel(const char* name, const char* file, int threads, int params_bytes, int shared_bytes, DType fragments,
         std::vector<BufferType> buffers);

  const char* name;
  const char* file;
  int threads, params_bytes, shared_bytes;
  DType fragments;  // kAbsent if it has no matrix product
  std::vector<BufferType> buffers;
  const char* text = nullptr;  // of its file, if that is not one of the library's
};

BT_EXPORT const std::vector<const Kernel*>& all_kernels();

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

  template <typename K>
  static Kernel describe(const char* name, const char* file) {
    static_assert(within_limits<K::kThreads, Shared, Params, kBuffers>());
    return {name, file, K::kThreads, sizeof(Params), sizeof(Shared), fragments_of<K>(), {buffer_type<Elements>()...}};
  }
};

// BT_KERNEL gives it a `kernel` for each K that is listed.
template <typename K>
struct Listed;

}  // namespace bt::gpu

// Use inside namespace bt::gpu.
#define BT_KERNEL(...)                                                                        \
  template <>                                                                                 \
  struct Listed<__VA_ARGS__> {                                                                \
    static inline const Kernel kernel =                                                       \
        Signature<decltype(__VA_ARGS__::run)>::describe<__VA_ARGS__>(#__VA_ARGS__, __FILE__); \
  };
