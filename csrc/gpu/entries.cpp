#include "gpu/entries.h"

#include <mutex>
#include <shared_mutex>
#include <string_view>
#include <unordered_map>

#include "common/symbol.h"

namespace bt::gpu {
namespace {

struct Index {
  Index() { add(Entry::first); }
  void add(const Entry* entry) {
    for (; entry; entry = entry->next) by_name[entry->name] = entry->function;
  }

  std::unordered_map<std::string_view, const void*> by_name;
  std::shared_mutex mutex;
};

Index& known() {
  static Index index;
  return index;
}

}  // namespace

const void* Entry::find(const char* name) {
  const std::shared_lock lock(known().mutex);
  const auto found = known().by_name.find(name);
  return found == known().by_name.end() ? nullptr : found->second;
}

void Entry::adopt(const char* library) {
  const Entry* list = function_in<const Entry*()>(library, "bt_entries")();
  const std::lock_guard lock(known().mutex);
  known().add(list);
}

}  // namespace bt::gpu
