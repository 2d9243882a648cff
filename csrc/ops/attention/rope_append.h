#pragma once
#include "common/operand.h"
#include "cpu/kernel.h"

namespace bt {

// Each token has `heads` heads of q, then kv_heads of k and as many of v. Those of q and k get an RMS norm, if they
// have a weight, and are rotated as in ops/rope/rope.h. Token l of a sequence goes to row start + l of the caches.
struct RopeAppendParams {
  i64 batch, length, heads, kv_heads, width, pairs, capacity;
  Operand qkv, q, k_cache, v_cache;  // [batch, rows, heads, width]
  Operand cos, sin;                  // [batch, length, pairs]
  Operand q_weight, k_weight;
  PerSequence start;
  Real eps, weight_offset;
  int interleaved;
};

BT_FN i64 all_heads(BT_CONSTANT RopeAppendParams& p) { return p.heads + 2 * p.kv_heads; }

BT_CPU_KERNEL(rope_append, const RopeAppendParams& p, const void* qkv, const void* cos, const void* sin,
              const void* start, const void* q_weight, const void* k_weight, void* q, void* k_cache, void* v_cache)

}  // namespace bt
