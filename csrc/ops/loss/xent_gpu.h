#pragma once
#include "gpu/memory.h"

namespace bt {
namespace gpu {

struct ClassParams {
  i64 count, classes, ignored;
  DType dtype;
};

// Reports a target that is no class. The loss's kernel only compares targets with positions, so none does harm.
struct CheckClasses {
  typedef ClassParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = kFlatThreads;

  static BT_FN void run(Place at, BT_SHARED Shared&, BT_CONSTANT Params& p, BT_GLOBAL const void* targets) {
    const i64 i = at.block * kThreads + at.rank;
    if (i >= p.count) return;
    const i64 target = read_index(targets, p.dtype, i);
    if (target != p.ignored && (target < 0 || target >= p.classes))
      report(at, "brotensor::softmax_xent: target must be a class or ignore_index, got ", target);
  }
};

BT_KERNEL(CheckClasses)

}  // namespace gpu
}  // namespace bt
