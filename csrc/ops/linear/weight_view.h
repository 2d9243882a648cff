// A float or packed weight, for CPU kernels that share several products among the threads themselves.
#pragma once
#include "common/blocks.h"
#include "common/operand.h"
#include "cpu/kernel.h"

namespace bt {

struct WeightView {
  const void *data, *scales, *bias;  // the last two may be null
  Packed packed;                     // of a float weight, only the sizes
  Operand floats;                    // absent for a packed weight
  Operand scales_operand, bias_operand;
};

// y[m, count] = x[m, columns] times the transpose of `count` rows of the weight, from `first` on, plus their bias.
struct RowProduct {
  const void* x;
  DType x_dtype;
  i64 m, x_pitch;
  i64 first, count;
  float* y;
  i64 y_pitch;
  bool int8_activations;
};

BT_FOR_EACH_BUILD(void multiply_rows(const WeightView& weight, const RowProduct& job))

}  // namespace bt
