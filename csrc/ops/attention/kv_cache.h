#pragma once
#include "common/operand.h"
#include "cpu/kernel.h"

namespace bt {

// One of the two copies, each [batch, rows, heads, width].
struct AppendOperands {
  i64 width;
  Operand source, cache;
};

struct AppendParams {
  i64 batch, length, heads, capacity;
  AppendOperands k, v;
  PerSequence start;
};

BT_CPU_KERNEL(append, const AppendParams& p, const void* k, const void* v, const void* start, void* k_cache,
              void* v_cache)

}  // namespace bt
