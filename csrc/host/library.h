// Defines an op and registers its host function for every back end.
#pragma once
#include <torch/library.h>

#include "host/check.h"

namespace bt {

void define_op(torch::Library& m, const char* schema, std::vector<at::Tag> tags, torch::CppFunction fake,
               c10::KernelFunction host);

// Registers a host function for each back end of this build.
void register_for_back_ends(torch::Library& m, const char* name, const c10::KernelFunction& host);

// The host function checks, allocates and launches. Stopping before the launch, it is also the fake kernel.
template <typename Function>
void define(torch::Library& m, const char* schema, Function* host, std::vector<at::Tag> tags = {}) {
  define_op(m, schema, std::move(tags), torch::CppFunction(host),
            c10::KernelFunction::makeFromUnboxedRuntimeFunction(host));
}

}  // namespace bt
