#include "core/settings.h"

#include <torch/library.h>

#include <atomic>
#include <utility>

#include "cpu/kernel.h"

namespace bt {
namespace {

enum class Route { automatic, own, vendor };
std::atomic<Route> route = Route::automatic;

void force_route(std::string_view name) {
  TORCH_CHECK(name == "automatic" || name == "own" || name == "vendor", "no route is named ", name);
  route = name == "own" ? Route::own : name == "vendor" ? Route::vendor : Route::automatic;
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

bool use_vendor(bool faster) { return route == Route::automatic ? faster : route == Route::vendor; }

std::string& fallback_cause() {
  thread_local std::string cause;
  return cause;
}

TORCH_LIBRARY(_brotensor, m) {
  m.def("force_route(str name) -> ()", force_route);
  m.def("own_route_is_forced() -> bool", [] { return route == Route::own; });
  m.def("instruction_set() -> str", instruction_set);
  m.def("limit_instruction_set(int level) -> ()", limit_instruction_set);
  m.def("take_fallback_cause() -> str", take_fallback_cause);
}

}  // namespace bt
