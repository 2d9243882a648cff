// The moments of an attention map, and small masks that are built on the device.
#pragma once
#include "common/operand.h"
#include "cpu/kernel.h"

namespace bt {

// For each key, mass = sum of map[query, key], and centroid = sum of map[query, key] (y, x) / mass.
struct MomentsParams {
  i64 batch, keys, grid_h, grid_w;
  Operand map;  // [batch, queries, keys], with a unit step. The results are contiguous, and of its dtype.
};

// mask[i] = x[first + i step] > 0.5.
struct SlotMaskParams {
  i64 count, first, step;
  DType dtype;
};

// mask[row, i] = i <= position[row].
struct CausalRowParams {
  i64 rows, length;
  PerSequence position;
};

BT_CPU_KERNEL(token_moments, const MomentsParams& p, const void* map, void* mass, void* centroid)
BT_CPU_KERNEL(slot_mask, const SlotMaskParams& p, const void* x, u8* mask)
BT_CPU_KERNEL(causal_rows, const CausalRowParams& p, const void* position, u8* mask)

}  // namespace bt
