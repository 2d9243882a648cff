// A CPU allocator for tests: new tensors are full of NaN, and a write just outside one is noticed.
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <unordered_map>

#include "common/poison.h"

namespace bt {
namespace {

class Guarded final : public c10::Allocator {
 public:
  static Guarded& instance() {
    static Guarded& allocator = *new Guarded;  // tensors may outlive static objects
    return allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    char* data = static_cast<char*>(c10::alloc_cpu(bytes + 2 * kBand)) + kBand;
    std::memset(data - kBand, kPoison, bytes + 2 * kBand);
    for (char* band : {data - kBand, data + bytes}) poison(band, kBand);
    const std::lock_guard lock(mutex_);
    live_[data] = bytes;
    return {data, data, release, c10::Device(c10::DeviceType::CPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

  // Of the allocations that are alive, or were freed since the last call.
  int64_t take_breaches() {
    const std::lock_guard lock(mutex_);
    for (const auto& [data, bytes] : live_) inspect(data, bytes);
    return std::exchange(breaches_, 0);
  }

 private:
  static constexpr size_t kBand = 256;
  static constexpr char kPoison = char(0xff);

  static void release(void* pointer) {
    Guarded& self = instance();
    char* data = static_cast<char*>(pointer);
    const std::lock_guard lock(self.mutex_);
    self.inspect(data, self.live_.extract(data).mapped());
    c10::free_cpu(data - kBand);
  }

  void inspect(char* data, size_t bytes) {
    for (char* band : {data - kBand, data + bytes}) {
      unpoison(band, kBand);
      breaches_ += std::count(band, band + kBand, kPoison) != kBand;
      std::memset(band, kPoison, kBand);
      poison(band, kBand);
    }
  }

  std::mutex mutex_;
  std::unordered_map<char*, size_t> live_;
  int64_t breaches_ = 0;
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(_brotensor, m) {
  m.def("guard_allocations(bool on) -> ()",
        [](bool on) { c10::SetCPUAllocator(on ? &Guarded::instance() : c10::GetDefaultCPUAllocator()); });
  m.def("take_breaches() -> int", [] { return Guarded::instance().take_breaches(); });
}

}  // namespace bt
