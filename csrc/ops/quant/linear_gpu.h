// The kernels of products.h, which stand apart so that another family can include it.
#pragma once
#include "ops/quant/products.h"

namespace bt {
namespace gpu {

#define BT_FOR_ONE_ROW(name) BT_KERNEL(PackedFewRows<k##name, 1>)
#define BT_FOR_FOUR_ROWS(name) BT_KERNEL(PackedFewRows<k##name, 4>)
BT_TUNED_TYPES(BT_FOR_ONE_ROW)
BT_TUNED_TYPES(BT_FOR_FOUR_ROWS)
BT_OTHER_TYPES(BT_FOR_FOUR_ROWS)
BT_FOR_ONE_ROW(Int8)
BT_FOR_FOUR_ROWS(Int8)
BT_KERNEL_FLOATS(PackedTiled, 64, false)
BT_KERNEL_FLOATS(PackedTiled, 64, true)
BT_KERNEL_HALVES(PackedTiled, 128, false)
BT_KERNEL_HALVES(PackedTiled, 128, true)
BT_KERNEL(ExpandWeight)

}  // namespace gpu
}  // namespace bt
