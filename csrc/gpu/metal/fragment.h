// gpu/host_fragment.h for Metal.
#pragma once
#include "gpu/metal/simdgroup_fragment.h"

namespace bt {
namespace gpu {

using namespace simdgroup;

BT_FN bool has_load_matrices() { return false; }
BT_FN void load_matrices(thread u32*, threadgroup const void*, bool) {}
BT_FN void touch_shared(threadgroup const void*, int) {}

BT_FN void copy_async(threadgroup void* to, device const void* from, bool present) {
  Words words = Words(0);
  if (present) words = *(device const Words*)from;
  *(threadgroup Words*)to = words;
}

BT_FN void await_copies() {}

}  // namespace gpu
}  // namespace bt
