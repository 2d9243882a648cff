// Tells AddressSanitizer about the memory that we hand out ourselves. In any other build this does nothing.
#pragma once
#include <cstddef>

#if defined(BT_SANITIZE)
#include <sanitizer/asan_interface.h>
#endif

namespace bt {

// Any access to these bytes is then reported.
inline void poison([[maybe_unused]] const void* start, [[maybe_unused]] std::size_t bytes) {
#if defined(BT_SANITIZE)
  __asan_poison_memory_region(start, bytes);
#endif
}

inline void unpoison([[maybe_unused]] const void* start, [[maybe_unused]] std::size_t bytes) {
#if defined(BT_SANITIZE)
  __asan_unpoison_memory_region(start, bytes);
#endif
}

}  // namespace bt
