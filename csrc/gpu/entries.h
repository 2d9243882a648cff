// The compiled kernels of a back end that has them ahead of time (CUDA, the emulator), by name. Each library
// has a list of its own.
#pragma once

namespace bt::gpu {

struct Entry {
  Entry(const char* name, const void* function) : name(name), function(function), next(first) { first = this; }

  const char* name;
  const void* function;
  const Entry* next;

  static inline const Entry* first = nullptr;
  static const void* find(const char* name);  // null if there is none

  // Adds the list of a library that was built for a user's op, which exports it as `bt_entries`.
  static void adopt(const char* library);
};

}  // namespace bt::gpu

#define BT_JOIN_EXPANDED(a, b) a##b
#define BT_JOIN(a, b) BT_JOIN_EXPANDED(a, b)
#define BT_ENTRY(name, ...) static const Entry BT_JOIN(entry_, __COUNTER__)(name, __VA_ARGS__);
