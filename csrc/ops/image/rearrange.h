#pragma once
#include "common/operand.h"
#include "cpu/kernel.h"

namespace bt {

// Fills a dense result from a view whose runs are too short for vectors. Dimensions are innermost first.
struct RearrangeParams {
  i64 size[6], stride[6];
  int element_bytes;
};

BT_CPU_KERNEL(rearrange, const RearrangeParams& p, const void* from, void* to)

}  // namespace bt
