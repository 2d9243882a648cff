// Whole turns are taken off an angle before it is rounded to float32, which at timestep 1000 would cost it 6e-5.
#pragma once
#include "common/operand.h"
#include "cpu/kernel.h"

namespace bt {

// The timesteps are contiguous. The last column of an odd `dim` is left alone.
struct TimestepParams {
  i64 rows, dim;
  i64 sines, cosines;  // their first columns
  DType steps, embedding;
  Real log_ratio;  // of neighbouring frequencies
};

BT_CPU_KERNEL(embed_timesteps, const TimestepParams& p, const void* steps, void* embedding)

}  // namespace bt
