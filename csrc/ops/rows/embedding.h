#pragma once
#include "cpu/kernel.h"
#include "math/operand.h"

namespace bt {

struct EmbeddingParams {
  i64 count, entries, width;
  Operand table, rows;  // [entries, width] and [count, width]
  DType index_dtype;    // the indices are contiguous
};

BT_CPU_KERNEL(embedding, const EmbeddingParams& p, const void* table, const void* indices, void* rows)

// `sorted` holds the indices in order, and `order` where each came from. Entries that none names are left
// alone.
BT_CPU_KERNEL(embedding_backward, const EmbeddingParams& p, const void* rows, const void* sorted, const i64* order,
              void* table)

}  // namespace bt
