// Takes a functor's branches on its mode out of the engines' loops.
#pragma once
#include "common/pointwise.h"
#include "cpu/vec.h"

namespace bt::cpu::BT_ISA {

inline constexpr int kAnyMode = -1;

// A functor's kUsualModes has a bit for each value of mode[0] that gets a loop of its own. Float16, float64 and x86's
// baseline are too rare to be worth the build time.
template <typename Functor, typename T>
constexpr int usual_modes() {
#if defined(BT_X86_VECTORS) || defined(BT_NEON)
  if constexpr (requires { Functor::kUsualModes; } && (std::is_same_v<T, float> || std::is_same_v<T, bf16>))
    return Functor::kUsualModes;
#endif
  return 0;
}

// Calls body(integral_constant<mode[0]>) if kModes has that bit and mode[1] is 0, and else with kAnyMode.
template <int kModes, typename Body>
BT_FN void with_mode(const int* mode, Body&& body) {
  if constexpr (kModes == 0) {
    body(std::integral_constant<int, kAnyMode>{});
  } else {
    constexpr int kMode = __builtin_ctz(kModes);
    if (mode[0] == kMode && mode[1] == 0) return body(std::integral_constant<int, kMode>{});
    with_mode<kModes&(kModes - 1)>(mode, body);
  }
}

template <int kMode, typename A, typename Params>
BT_FN Arguments<Vec<A>> vector_arguments(const Params& p) {
  Arguments<Vec<A>> args = arguments_of<Vec<A>, A>(p);
  if (kMode != kAnyMode) {
    args.mode[0] = kMode;
    args.mode[1] = 0;
  }
  return args;
}

}  // namespace bt::cpu::BT_ISA
