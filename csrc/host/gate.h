// The autograd gate. A Python formula costs several microseconds a call even when no gradient is wanted, so a
// C++ kernel on the per-backend autograd keys stands in front of it, and calls it only when one is.
#pragma once
#include <torch/library.h>

namespace bt {

// For an op that mutates, this also keeps the version counters of its written arguments.
void install_gate(torch::Library& m, const char* name, bool mutates);

}  // namespace bt
