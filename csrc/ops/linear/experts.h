// A pair is a token and one of its choices, and pair i has row i of the results. One whose expert is the number of
// experts has none, and gives zeros.
#pragma once
#include "common/operand.h"
#include "cpu/kernel.h"

namespace bt {

struct Pairs {
  i64 count, choices, experts;
  DType dtype;  // of the experts' numbers, which are contiguous
};

// A [rows, width] matrix with a row for each pair, or for each token, which its pairs then share.
struct PairRows {
  Operand rows;
  i64 width;
  int by_token;
};

// How many bytes lie between one expert and the next.
struct ExpertStrides {
  i64 weight, scales, bias;
};

// y[e] = the sum over expert e's pairs of the outer product of their rows of a and b. y is contiguous.
struct GroupedOuterParams {
  Pairs pairs;
  PairRows a, b;
  DType dtype;
};

BT_CPU_KERNEL(grouped_outer, const GroupedOuterParams& p, const void* experts, const void* a, const void* b, void* y)

}  // namespace bt
