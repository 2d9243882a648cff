// Declares a CPU kernel once for all instruction sets. Each *_cpu.cpp is compiled once per set, with BT_ISA
// naming its namespace. Nothing registers itself: a static initialiser built for AVX-512 would run, and
// fault, on any processor that loads the library.
#pragma once

#if defined(__METAL_VERSION__) || defined(__CUDACC__)
#define BT_CPU_KERNEL(name, ...)
#else

namespace bt::cpu {

enum class Isa { baseline, avx2, avx512 };

// What the processor has, less what ATEN_CPU_CAPABILITY rules out.
struct Processor {
  Isa isa;
  bool bf16_dot;  // AVX512-BF16
  bool int8_dot;  // AVX512-VNNI, or Arm's dot-product extension
  bool amx;
  bool tuned_blas;  // the BLAS behind ATen's float32 GEMM has fast paths for this processor
};

const Processor& processor();

// Whether torch has it, and the user has left it on.
bool aten_has_onednn();

// Without bfloat16 instructions, or without oneDNN, ATen's half products and convolutions are many times slower than
// float32's.
bool aten_has_bfloat16();

// For tests: from now on use no more than this, within what there is.
void limit_processor(Isa isa, bool bf16_dot);

void count_launch();
// How many kernels this thread has launched since it last asked.
long take_launches();

template <typename Function>
struct Builds {
  Function* baseline;
  Function* avx2;
  Function* avx512;

  Function* best() const {
    const Isa isa = processor().isa;
    return isa == Isa::avx512 && avx512 ? avx512 : isa != Isa::baseline ? avx2 : baseline;
  }

  // Every launch of a CPU kernel passes through here.
  template <typename... Arguments>
  void run(const Arguments&... arguments) const {
    count_launch();
    best()(arguments...);
  }
};

}  // namespace bt::cpu

// A library may lack a build of a kernel, whose address is then null. Memory-bound kernels have no AVX-512 build, and
// a library for one machine has only that machine's instruction set.
#if defined(__x86_64__)
#define BT_MAY_BE_ABSENT __attribute__((weak, visibility("hidden")))
#define BT_BUILDS_OF(name) {cpu::baseline::name, cpu::avx2::name, cpu::avx512::name}
#else
#define BT_MAY_BE_ABSENT
#define BT_BUILDS_OF(name) {cpu::baseline::name, nullptr, nullptr}
#endif

// Repeats a declaration in the namespace of each instruction set. Use it, and the next, inside namespace bt.
#define BT_FOR_EACH_BUILD(...) \
  namespace cpu::baseline {    \
  __VA_ARGS__;                 \
  }                            \
  namespace cpu::avx2 {        \
  __VA_ARGS__;                 \
  }                            \
  namespace cpu::avx512 {      \
  __VA_ARGS__;                 \
  }

// Declares a kernel that returns void, and lists its builds as cpu::name.
#define BT_CPU_KERNEL(name, ...)                                      \
  BT_FOR_EACH_BUILD(BT_MAY_BE_ABSENT void name(__VA_ARGS__))          \
  namespace cpu {                                                     \
  inline constexpr Builds<void(__VA_ARGS__)> name BT_BUILDS_OF(name); \
  }

#endif
