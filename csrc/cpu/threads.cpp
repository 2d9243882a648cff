#include "cpu/threads.h"

#include <ATen/Parallel.h>
#include <c10/core/impl/alloc_cpu.h>

#include <atomic>
#include <memory>
#include <utility>
#include <vector>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "common/poison.h"

#if AT_PARALLEL_OPENMP && !defined(_OPENMP)
#error "Without the OpenMP flag, at::parallel_for is silently serial."
#endif

namespace bt::cpu {
namespace {

i64 grain_for(i64 cost) { return ceil_div(kGrain, max<i64>(cost, 1)); }

// A thread's scratch buffers, by nesting depth.
struct Arena {
  static constexpr i64 kMaxKept = 4 << 20;

  struct Buffer {
    std::unique_ptr<void, decltype(&c10::free_cpu)> data{nullptr, c10::free_cpu};
    i64 bytes = 0;
  };
  std::vector<Buffer> buffers;
  size_t depth = 0;
};

thread_local Arena thread_arena;

thread_local bool flush_is_wanted = false;

// Sets what this thread's processor does with subnormals, for as long as it lives.
class SubnormalMode {
#if defined(__x86_64__)
 public:
  explicit SubnormalMode(bool flush) { _mm_setcsr(flush ? before_ | kFlush : before_ & ~kFlush); }
  ~SubnormalMode() { _mm_setcsr(before_); }

 private:
  static constexpr unsigned kFlush = 0x8040;  // flush results to zero, and read operands as zero
  const unsigned before_ = _mm_getcsr();
#else
 public:
  explicit SubnormalMode(bool) {}
#endif
};

}  // namespace

int thread_count() { return at::in_parallel_region() ? 1 : at::get_num_threads(); }

void parallel_for(i64 n, i64 cost, c10::function_ref<void(i64, i64)> body) {
  if (!flush_is_wanted) return at::parallel_for(0, n, grain_for(cost), body);
  // A new thread inherits this mode from the one that starts it, so it must be off while the pool may grow.
  const SubnormalMode for_new_threads(false);
  at::parallel_for(0, n, grain_for(cost), [&](i64 begin, i64 end) {
    const SubnormalMode for_the_body(true);
    body(begin, end);
  });
}

FlushSubnormals::FlushSubnormals() : before_(std::exchange(flush_is_wanted, true)) {}
FlushSubnormals::~FlushSubnormals() { flush_is_wanted = before_; }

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
  if (buffer.bytes > Arena::kMaxKept) buffer = {};
}

}  // namespace bt::cpu
