#include "cpu/threads.h"

#include <ATen/Parallel.h>
#include <c10/core/impl/alloc_cpu.h>

#include <atomic>
#include <memory>
#include <vector>

#include "core/poison.h"

#if AT_PARALLEL_OPENMP && !defined(_OPENMP)
#error "Without the OpenMP flag, at::parallel_for is silently serial."
#endif

namespace bt::cpu {
namespace {

i64 grain_for(i64 cost) { return ceil_div(kGrain, greater<i64>(cost, 1)); }

// A thread's scratch buffers, by nesting depth.
struct Arena {
  static constexpr i64 kLargestKept = 4 << 20;

  struct Buffer {
    std::unique_ptr<void, decltype(&c10::free_cpu)> data{nullptr, c10::free_cpu};
    i64 bytes = 0;
  };
  std::vector<Buffer> buffers;
  size_t depth = 0;
};

thread_local Arena thread_arena;

}  // namespace

int thread_count() { return at::in_parallel_region() ? 1 : at::get_num_threads(); }

void parallel_for(i64 n, i64 cost, c10::function_ref<void(i64, i64)> body) {
  at::parallel_for(0, n, grain_for(cost), body);
}

void parallel_tasks(i64 n, i64 cost, c10::function_ref<void(i64)> body) {
  std::atomic<i64> next{0};
  parallel_for(n, cost, [&](i64, i64) {
    for (i64 task; (task = next.fetch_add(1, std::memory_order_relaxed)) < n;) body(task);
  });
}

ScratchBytes::ScratchBytes(i64 bytes) {
  Arena& arena = thread_arena;
  if (arena.depth == arena.buffers.size()) arena.buffers.emplace_back();
  Arena::Buffer& buffer = arena.buffers[arena.depth];
  if (buffer.bytes < bytes) {
    buffer.data.reset(c10::alloc_cpu(bytes));
    buffer.bytes = bytes;
  }
  data_ = buffer.data.get();
  poison(data_, buffer.bytes);
  unpoison(data_, bytes);
  ++arena.depth;
}

ScratchBytes::~ScratchBytes() {
  Arena& arena = thread_arena;
  Arena::Buffer& buffer = arena.buffers[--arena.depth];
  if (buffer.bytes > Arena::kLargestKept) buffer = {};
}

}  // namespace bt::cpu
