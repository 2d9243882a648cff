// How a kernel header is compiled for the emulator.
#pragma once
#include <cstddef>
#include <utility>

#include "gpu/entries.h"
#include "gpu/host_primitives.h"

namespace bt::gpu {

struct Emulated {
  void (*run)(Place at, void* shared, const void* params, void* const* buffers);
  int threads;
  std::size_t shared_bytes;
  DType fragments;
};

template <typename K, typename Run>
struct EntryOf;

template <typename K, typename Shared, typename Params, typename... Elements>
struct EntryOf<K, void(Place, Shared&, const Params&, Elements*...)> {
  static_assert(within_limits<K::kThreads, Shared, Params, sizeof...(Elements)>());

  BT_FLATTEN static void run(Place at, void* shared, const void* params, void* const* buffers) {
    [&]<std::size_t... i>(std::index_sequence<i...>) {
      K::run(at, *static_cast<Shared*>(shared), *static_cast<const Params*>(params),
             static_cast<Elements*>(buffers[i])...);
    }(std::index_sequence_for<Elements...>{});
  }

  static constexpr Emulated emulated = {run, K::kThreads, sizeof(Shared), fragments_of<K>()};
};

}  // namespace bt::gpu

#define BT_KERNEL(...) BT_ENTRY(#__VA_ARGS__, &EntryOf<__VA_ARGS__, decltype(__VA_ARGS__::run)>::emulated)
