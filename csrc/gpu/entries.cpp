#include "gpu/entries.h"

#include <string_view>
#include <unordered_map>

namespace bt::gpu {

const void* Entry::find(const char* name) {
  static const auto by_name = [] {
    std::unordered_map<std::string_view, const void*> map;
    for (const Entry* entry = first; entry; entry = entry->next) map[entry->name] = entry->function;
    return map;
  }();
  const auto found = by_name.find(name);
  return found == by_name.end() ? nullptr : found->second;
}

}  // namespace bt::gpu
