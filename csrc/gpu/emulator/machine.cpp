// Each lane runs until it must wait, and each warp until all its lanes wait for the block. That is as far
// apart as hardware may let them drift, so a missing barrier reads poison or a stale value in one of the two
// orders.
#include "gpu/emulator/machine.h"

#include <cstring>
#include <memory>
#include <mutex>
#include <stdexcept>

#include "common/poison.h"
#include "gpu/emulator/entry.h"
#include "gpu/emulator/fiber.h"
#include "gpu/emulator/lane.h"
#include "gpu/emulator/traffic.h"

namespace bt::gpu {
namespace {

using emulator::fault, emulator::kLanes, emulator::kMaxThreads;

constexpr size_t kStackBytes = (128 << 10) + 320;  // not a power of two, or all stacks would share cache sets

enum class Wait { start, shuffle, matrix, warp, block, end };

struct Thread {
  void* context;
  char* stack;
  Wait wait;
  int line;
  emulator::WarpOperation* operation;
  int turn;  // which of the two shuffle slots is next
  u32 offered[2];
};

struct Machine {
  const emulator::Grid* grid;
  const Emulated* kernel;
  std::vector<void*> addresses;
  i64 block;
  int rank;
  Thread threads[kMaxThreads];
  void* operands[kMaxThreads];
  void* scheduler;
  std::unique_ptr<char[]> stacks;
  std::vector<char*> free_stacks;  // a kernel that never waits uses one, as a plain loop would
  alignas(64) char shared[kMaxSharedBytes];
  std::string fault, reported;
  bool reversed;
  std::set<std::string> launched;
  std::mutex mutex;
} machine;

void suspend(Wait wait, int line) {
  Thread& self = machine.threads[machine.rank];
  self.wait = wait;
  self.line = line;
  bt_switch_fiber(&self.context, machine.scheduler);
}

[[noreturn]] void fail(const std::string& what) {
  if (machine.stacks) unpoison(machine.stacks.get(), kMaxThreads * kStackBytes);  // of the frames that never return
  throw std::runtime_error(std::string("emulator: ") + machine.grid->kernel + ", block " +
                           std::to_string(machine.block) + ": " + what);
}

void thread_body() {
  machine.kernel->run({machine.block, machine.rank}, machine.shared, machine.grid->params, machine.addresses.data());
  suspend(Wait::end, 0);
}

void resume(int rank) {
  Thread& thread = machine.threads[machine.rank = rank];
  if (thread.wait == Wait::start) {
    thread.stack = machine.free_stacks.back();
    machine.free_stacks.pop_back();
    thread.context = make_fiber(thread.stack, kStackBytes, thread_body);
  }
  bt_switch_fiber(&machine.scheduler, thread.context);
  if (!machine.fault.empty()) fail(std::exchange(machine.fault, ""));
  if (thread.wait == Wait::end) machine.free_stacks.push_back(thread.stack);
}

std::string whereabouts(int rank) {
  const Thread& thread = machine.threads[rank];
  const char* place = thread.wait == Wait::shuffle  ? "a shuffle"
                      : thread.wait == Wait::matrix ? "a matrix instruction"
                      : thread.wait == Wait::warp   ? "a warp barrier"
                                                    : "a barrier";
  return "thread " + std::to_string(rank) +
         (thread.wait == Wait::end ? " has returned"
                                   : std::string(" waits at ") + place + " on line " + std::to_string(thread.line));
}

void require_together(int first, int other) {
  const Thread &a = machine.threads[first], &b = machine.threads[other];
  if (a.wait != b.wait || a.line != b.line) fail("divergence: " + whereabouts(first) + ", but " + whereabouts(other));
}

int nth(int i, int count) { return machine.reversed ? count - 1 - i : i; }

void run_warp(int first) {
  const Thread* lanes = machine.threads + first;
  do {
    for (int i = 0; i < kLanes; ++i) resume(first + nth(i, kLanes));
    for (int i = 1; i < kLanes; ++i) {
      require_together(first, first + i);
      if (lanes->wait == Wait::matrix && lanes[i].operation != lanes->operation)
        fail("divergence: the lanes of warp " + std::to_string(first / kLanes) + " are at different instructions");
    }
    if (emulator::counting == emulator::Counting::accesses) emulator::end_accesses();
    if (lanes->wait == Wait::matrix) lanes->operation(machine.operands + first);
  } while (lanes->wait != Wait::block && lanes->wait != Wait::end);
}

void run_block() {
  const int warps = machine.kernel->threads / kLanes;
  std::memset(machine.shared, 0xff, machine.kernel->shared_bytes);  // NaN in every float type
  emulator::reset_copies();
  for (int rank = 0; rank < machine.kernel->threads; ++rank) machine.threads[rank] = {};
  do {
    for (int i = 0; i < warps; ++i) run_warp(nth(i, warps) * kLanes);
    for (int i = 1; i < warps; ++i) require_together(0, i * kLanes);
  } while (machine.threads[0].wait != Wait::end);
}

bool inside(const void* address, i64 bytes, const void* start, i64 size) {
  const uintptr_t distance = reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(start);
  return bytes <= size && distance <= uintptr_t(size - bytes);
}

}  // namespace

int emulator::running_rank() { return machine.rank; }
DType emulator::declared_fragments() { return machine.kernel->fragments; }

// An exception cannot leave a fiber: the scheduler throws, and abandons it.
void emulator::fault(const char* what) {
  machine.fault = std::string(what) + " in thread " + std::to_string(machine.rank);
  suspend(Wait::end, 0);
}

void emulator::together(WarpOperation* operation, void* operands) {
  machine.threads[machine.rank].operation = operation;
  machine.operands[machine.rank] = operands;
  suspend(Wait::matrix, 0);
}

void barrier(int line) { suspend(Wait::block, line); }
void warp_barrier(int line) { suspend(Wait::warp, line); }

// Two slots in turn: a lane may offer its next value before a slower one has read this one.
u32 shuffle_bits(u32 value, int lane, int line) {
  if (lane < 0 || lane >= kLanes) fault("a shuffle names a lane outside the warp");
  const int turn = machine.threads[machine.rank].turn ^= 1;
  machine.threads[machine.rank].offered[turn] = value;
  suspend(Wait::shuffle, line);
  return machine.threads[machine.rank / kLanes * kLanes + lane].offered[turn];
}

u32 shuffle_bits_xor(u32 value, int mask, int line) { return shuffle_bits(value, machine.rank % kLanes ^ mask, line); }

u32 shared_add(u32* target, u32 value) {
  emulator::shared_offset(target, 4);
  return std::exchange(*target, *target + value);
}

void global_add(float* target, float value) {
  touch(target, 4);
  *target += value;
}

void global_add_pair(float* target, float first, float second) {
  touch(target, 8);
  target[0] += first;
  target[1] += second;
}

void report(Place, const char* message, i64 value) {
  if (machine.reported.empty()) machine.reported = message + std::to_string(value);
}

void emulator::check_global(const void* address, int bytes) {
  if (reinterpret_cast<uintptr_t>(address) & (bytes - 1)) fault("an access is misaligned");
  for (const emulator::Buffer& buffer : machine.grid->buffers) {
    if (inside(address, bytes, buffer.address, buffer.bytes)) return;
  }
  fault("an access is outside every buffer");
}

int emulator::shared_offset(const void* address, int bytes) {
  if (reinterpret_cast<uintptr_t>(address) & (bytes - 1)) fault("an access to shared memory is misaligned");
  if (!inside(address, bytes, machine.shared, machine.kernel->shared_bytes))
    fault("an access is outside shared memory");
  return int(static_cast<const char*>(address) - machine.shared);
}

void emulator::run(const Grid& grid) {
  const std::lock_guard lock(machine.mutex);
  machine.grid = &grid;
  machine.kernel = static_cast<const Emulated*>(Entry::find(grid.kernel));
  machine.block = grid.first_block;
  if (!machine.kernel) fail("the kernel was not compiled for the emulator");
  if (grid.threads != machine.kernel->threads)
    fail("launched with " + std::to_string(grid.threads) + " threads a block");
  // The check of the layout comes before whichever call is first in a process, and is no part of that call.
  const bool is_check = std::string_view(grid.kernel).starts_with("CheckLayout");
  if (!is_check) machine.launched.insert(grid.kernel);
  if (counting != Counting::off) count_launch(grid.kernel, grid.blocks);
  if (counting == Counting::blocks && !is_check) return;
  machine.reported.clear();
  poison(machine.shared, sizeof machine.shared);
  unpoison(machine.shared, machine.kernel->shared_bytes);
  machine.addresses.clear();
  for (const Buffer& buffer : grid.buffers) machine.addresses.push_back(buffer.address);
  if (!machine.stacks) machine.stacks.reset(new char[kMaxThreads * kStackBytes]);
  machine.free_stacks.clear();
  for (int i = 0; i < kMaxThreads; ++i) machine.free_stacks.push_back(machine.stacks.get() + i * kStackBytes);

  for (i64 i = 0; i < grid.blocks; ++i) {
    machine.block = grid.first_block + (machine.reversed ? grid.blocks - 1 - i : i);
    run_block();
  }
  if (!machine.reported.empty()) throw std::runtime_error(machine.reported);
}

void emulator::set_reversed(bool reversed) { machine.reversed = reversed; }

std::set<std::string> emulator::take_launched() { return std::exchange(machine.launched, {}); }

}  // namespace bt::gpu
