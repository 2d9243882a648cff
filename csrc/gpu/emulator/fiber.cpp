#include "gpu/emulator/fiber.h"

#include <cstdint>

#if defined(__APPLE__)
#define BT_SWITCH_LABEL ".private_extern _bt_switch_fiber\n_bt_switch_fiber:\n"
#else
#define BT_SWITCH_LABEL ".globl bt_switch_fiber\n.hidden bt_switch_fiber\nbt_switch_fiber:\n"
#endif

#if defined(__x86_64__)
// The frame is six registers, the address to go on from, and a word that aligns the stack as a call would.
constexpr int kFrameWords = 8, kResumeWord = 6;
asm(".text\n.p2align 4\n" BT_SWITCH_LABEL R"(
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)");
#elif defined(__aarch64__)
constexpr int kFrameWords = 20, kResumeWord = 11;
asm(".text\n.p2align 4\n" BT_SWITCH_LABEL R"(
  stp x19, x20, [sp, #-160]!
  stp x21, x22, [sp, #16]
  stp x23, x24, [sp, #32]
  stp x25, x26, [sp, #48]
  stp x27, x28, [sp, #64]
  stp x29, x30, [sp, #80]
  stp d8, d9, [sp, #96]
  stp d10, d11, [sp, #112]
  stp d12, d13, [sp, #128]
  stp d14, d15, [sp, #144]
  mov x9, sp
  str x9, [x0]
  mov sp, x1
  ldp x21, x22, [sp, #16]
  ldp x23, x24, [sp, #32]
  ldp x25, x26, [sp, #48]
  ldp x27, x28, [sp, #64]
  ldp x29, x30, [sp, #80]
  ldp d8, d9, [sp, #96]
  ldp d10, d11, [sp, #112]
  ldp d12, d13, [sp, #128]
  ldp d14, d15, [sp, #144]
  ldp x19, x20, [sp], #160
  ret
)");
#else
#error "The emulator runs on x86-64 and AArch64."
#endif

namespace bt::gpu {

void* make_fiber(void* stack, std::size_t bytes, void (*body)()) {
  const std::uintptr_t top = (reinterpret_cast<std::uintptr_t>(stack) + bytes) & ~std::uintptr_t(15);
  void** frame = reinterpret_cast<void**>(top) - kFrameWords;
  for (int i = 0; i < kFrameWords; ++i) frame[i] = nullptr;
  frame[kResumeWord] = reinterpret_cast<void*>(body);
  return frame;
}

}  // namespace bt::gpu
