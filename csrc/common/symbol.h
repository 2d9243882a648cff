#pragma once
#include <dlfcn.h>

#include <stdexcept>

namespace bt {

// A C function of a shared library, which stays loaded. Its other symbols are kept from everyone else: they may be
// built for another instruction set.
template <typename Function>
Function* function_in(const char* library, const char* name) {
  void* handle = dlopen(library, RTLD_NOW | RTLD_LOCAL);
  void* symbol = handle ? dlsym(handle, name) : nullptr;
  if (!symbol) throw std::runtime_error(dlerror());
  return reinterpret_cast<Function*>(symbol);
}

}  // namespace bt
