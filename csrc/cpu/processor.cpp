#include <ATen/Context.h>
#include <ATen/Version.h>

#include "cpu/kernel.h"
#include "cpu/pointwise_loops.h"

#include <algorithm>
#include <utility>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace bt::cpu {
namespace {

// Whether the library has all the kernels of that instruction set. It has either one set or all of them.
bool is_built(Isa isa) {
  const auto& marker = pointwise_tiles;
  return (isa == Isa::avx512 ? marker.avx512 : isa == Isa::avx2 ? marker.avx2 : marker.baseline) != nullptr;
}

Processor detect() {
#if defined(__x86_64__)
  // ATen has read ATEN_CPU_CAPABILITY, but takes it at its word, even where the processor lacks the set.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 =
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const Isa widest = avx512 ? Isa::avx512 : avx2 ? Isa::avx2 : Isa::baseline;
  const std::string asked = at::get_cpu_capability();
  Isa isa = std::min(widest, asked == "AVX512" ? Isa::avx512 : asked == "AVX2" ? Isa::avx2 : Isa::baseline);
  if (!is_built(isa)) isa = is_built(Isa::avx512) ? Isa::avx512 : is_built(Isa::avx2) ? Isa::avx2 : Isa::baseline;
  TORCH_CHECK(isa <= widest, "brotensor: this library has only ", isa == Isa::avx2 ? "AVX2" : "AVX-512",
              " kernels, which this processor cannot run; build it on this machine");
  unsigned a = 0, b = 0, c = 0, d = 0;
  const bool amx = __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d >> 22 & 1);
  const bool bf16_dot = __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 5 & 1);
  // MKL keeps its fast paths for Intel's processors.
  return {isa, isa == Isa::avx512 && bf16_dot, isa == Isa::avx512 && __builtin_cpu_supports("avx512vnni"),
          isa == Isa::avx512 && amx, __builtin_cpu_is("intel") != 0};
#elif defined(__aarch64__) && defined(__linux__)
  return {Isa::baseline, false, (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0, false, true};
#elif defined(__ARM_FEATURE_DOTPROD)
  return {Isa::baseline, false, true, false, true};
#else
  return {Isa::baseline, false, false, false, true};
#endif
}

thread_local long launches = 0;

Processor& in_use() {
  static Processor processor = detect();
  return processor;
}

}  // namespace

const Processor& processor() { return in_use(); }

bool aten_has_onednn() { return at::hasMKLDNN() && at::globalContext().userEnabledMkldnn(); }

bool aten_has_bfloat16() { return processor().bf16_dot && aten_has_onednn(); }

void count_launch() { ++launches; }

long take_launches() { return std::exchange(launches, 0); }

void limit_processor(Isa isa, bool bf16_dot) {
  Processor limited = detect();
  if (isa < limited.isa && is_built(isa)) limited.isa = isa;
  limited.bf16_dot &= bf16_dot && isa == Isa::avx512;
  limited.int8_dot &= isa == Isa::avx512;
  limited.amx &= limited.bf16_dot;
  in_use() = limited;
}

}  // namespace bt::cpu
