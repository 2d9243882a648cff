// Records a sequence of calls to our ops, to make them again on other inputs with no Python in between.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/FunctionRef.h>

namespace bt {

// Runs a call, whose arguments are on top of the stack. If this thread is recording, the call is added.
void run_and_record(const c10::OperatorHandle& op, torch::jit::Stack* stack, c10::function_ref<void()> run);

}  // namespace bt
