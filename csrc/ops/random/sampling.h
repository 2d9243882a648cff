#pragma once
#include "common/operand.h"
#include "cpu/kernel.h"

namespace bt {

// A token's weight is exp(-(best logit - its logit) / temperature). The filters keep a prefix of the tokens
// in the order of (logit, lower index first). Row r then takes the first survivor, by index, at which the
// running weight passes uniform r of the stream times the survivors' total.
struct SampleParams {
  i64 rows, width;
  i64 top_k;  // 1 for the argmax; `width` for no limit
  i64 rng_step;
  u64 top_p;  // in units of 2^-32
  Operand logits;
  float inverse_temperature, min_p;
};

// What the CPU kernel writes in place of a token, for the host to raise.
BT_CONST int kRowHasNaN = -1, kRowHasNoToken = -2;

// GPU kernels sort by one 64-bit key, which has 24 bits for the index.
BT_CONST int kMaxTokens = 1 << 24;

BT_CPU_KERNEL(sample, const SampleParams& p, const void* logits, const i64* rng, i64* tokens)

}  // namespace bt
