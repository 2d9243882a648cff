// State that Python reads and sets through torch.ops._brotensor.
#pragma once
#include <string>

namespace bt {

// Whether to hand dense work to ATen's vendor library. Tests force each answer; otherwise it is `faster`.
bool use_vendor(bool faster);

// Why this thread's current call is about to run its reference, if a back end gave it up.
std::string& fallback_cause();

}  // namespace bt
