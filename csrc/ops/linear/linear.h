#pragma once
#include "common/activation.h"
#include "common/operand.h"
#include "cpu/kernel.h"

namespace bt {

// y = activation(x weight^T + bias), rounded once. `pre`, if present, gets the activation's argument.
struct LinearParams {
  i64 rows, outputs, depth;
  Operand x, weight, bias, y, pre;
  Activation activation;
};

BT_CPU_KERNEL(linear, const LinearParams& p, const void* x, const void* weight, const void* bias, void* y, void* pre)

// y[i] = a[i] b[i] for each index i of two batch dimensions, rounded once.
struct MatmulParams {
  i64 outer, inner, rows, columns, depth;
  Operand a, b, y;  // [outer, inner, rows, depth], [outer, inner, depth, columns], [outer, inner, rows, columns]
};

BT_CPU_KERNEL(matmul, const MatmulParams& p, const void* a, const void* b, void* y)

}  // namespace bt
