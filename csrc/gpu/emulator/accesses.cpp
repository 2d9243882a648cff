// Checks and counts memory accesses. A copy's target is NaN until its thread waits, and it is a fault to touch it.
#include <bitset>
#include <cstring>
#include <vector>

#include "gpu/emulator/lane.h"
#include "gpu/emulator/traffic.h"
#include "gpu/fragment.h"

namespace bt::gpu {
namespace {

using namespace emulator;

struct Copy {
  void* to;
  const void* from;  // null for zeros
};

std::vector<Copy> copies[kMaxThreads];
std::bitset<kMaxSharedBytes / sizeof(Words)> awaited;

void count(const void* site, const void* address, int bytes, bool shared) {
  if (counting == Counting::accesses) count_access(site, running_rank() % kLanes, address, bytes, shared);
}

size_t settled_chunk(const void* address, int bytes) {
  const size_t chunk = shared_offset(address, bytes) / sizeof(Words);
  if (awaited[chunk]) fault("shared memory is touched before its copy's wait");
  return chunk;
}

}  // namespace

void emulator::reset_copies() {
  if (awaited.none()) return;
  for (std::vector<Copy>& own : copies) own.clear();
  awaited.reset();
}

void touch(const void* address, int bytes) {
  check_global(address, bytes);
  count(__builtin_return_address(0), address, bytes, false);
}

void touch_shared(const void* address, int bytes) {
  settled_chunk(address, bytes);
  count(__builtin_return_address(0), address, bytes, true);
}

void copy_async(void* to, const void* from, bool present) {
  if (present) check_global(from, sizeof(Words));
  count(__builtin_return_address(0), present ? from : nullptr, sizeof(Words), false);
  count(__builtin_return_address(0), to, sizeof(Words), true);
  awaited.set(settled_chunk(to, sizeof(Words)));
  std::memset(to, 0xff, sizeof(Words));
  copies[running_rank()].push_back({to, present ? from : nullptr});
}

void await_copies() {
  for (const Copy& copy : copies[running_rank()]) {
    *static_cast<Words*>(copy.to) = copy.from ? *static_cast<const Words*>(copy.from) : Words{};
    awaited.reset(shared_offset(copy.to, sizeof(Words)) / sizeof(Words));
  }
  copies[running_rank()].clear();
}

}  // namespace bt::gpu
