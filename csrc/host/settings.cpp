#include "host/settings.h"

#include <torch/library.h>

#include <atomic>
#include <utility>

#include "cpu/kernel.h"

namespace bt {
namespace {

enum class Route { automatic, own, aten };
std::atomic<Route> route = Route::automatic;

constinit std::atomic<CapabilityOf*> capabilities[c10::COMPILE_TIME_MAX_DEVICE_TYPES] = {};

void force_route(std::string_view name) {
  TORCH_CHECK(name == "automatic" || name == "own" || name == "aten", "no route is named ", name);
  route = name == "own" ? Route::own : name == "aten" ? Route::aten : Route::automatic;
}

std::string instruction_set() {
  const cpu::Processor& processor = cpu::processor();
  if (processor.isa == cpu::Isa::avx512) return processor.bf16_dot ? "AVX-512 with BF16" : "AVX-512";
  if (processor.isa == cpu::Isa::avx2) return "AVX2";
#if defined(__aarch64__)
  return processor.int8_dot ? "NEON with DotProd" : "NEON";
#else
  return "baseline";
#endif
}

// Level 0 is the baseline; 1 AVX2, 2 AVX-512, and 3 lifts the limit.
void limit_instruction_set(int64_t level) {
  TORCH_CHECK(level >= 0 && level <= 3, "no instruction set has level ", level);
  cpu::limit_processor(cpu::Isa(level < 3 ? level : 2), level == 3);
}

std::string take_fallback_cause() { return std::exchange(fallback_cause(), ""); }

}  // namespace

bool use_aten(bool faster) { return route == Route::automatic ? faster : route == Route::aten; }

int cuda_capability(const at::Tensor& t) {
  CapabilityOf* source = capabilities[int(t.device().type())];
  return source ? source(t.device().index()) : 0;
}

void set_cuda_capability(c10::DeviceType device, CapabilityOf* source) { capabilities[int(device)] = source; }

std::string& fallback_cause() {
  thread_local std::string cause;
  return cause;
}

TORCH_LIBRARY(_brotensor, m) {
  m.def("force_route(str name) -> ()", force_route);
  m.def("forced_route() -> str", [] {
    return std::string(route == Route::own ? "own" : route == Route::aten ? "aten" : "automatic");
  });
  m.def("cuda_capability(Tensor t) -> int", [](const at::Tensor& t) { return int64_t(cuda_capability(t)); });
  m.def("instruction_set() -> str", instruction_set);
  m.def("limit_instruction_set(int level) -> ()", limit_instruction_set);
  m.def("take_cpu_launches() -> int", [] { return int64_t(cpu::take_launches()); });
  m.def("take_fallback_cause() -> str", take_fallback_cause);
}

}  // namespace bt
