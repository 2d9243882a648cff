// The autograd gate. A backward in Python costs several microseconds a call to register, even when no gradient is
// wanted. So a C++ kernel on the per-backend autograd keys stands in front of it, and calls it only when an input
// requires a gradient.
#pragma once
#include <torch/library.h>

namespace bt {

// For an op that mutates, this also keeps the version counters of its written arguments.
void install_gate(torch::Library& m, const char* name, bool mutates);

}  // namespace bt
