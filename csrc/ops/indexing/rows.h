#pragma once
#include "common/operand.h"
#include "cpu/kernel.h"

namespace bt {

// Which op a kernel serves. The gathers' gradients take their names, and add into zeros.
enum IndexOp : int { kLookup, kGather, kScatter, kScatterAdd };

struct EmbeddingParams {
  i64 count, entries, width;
  Operand table, rows;  // [entries, width] and [count, width]
  DType index_dtype;    // the indices are contiguous
  IndexOp op;
};

BT_CPU_KERNEL(embedding, const EmbeddingParams& p, const void* table, const void* indices, void* rows)

// Adds each row to its entry, in order and with one rounding; for kScatter, an entry becomes its last row. The indices
// are sorted, and `order` says where each came from. A CPU needs that only for sums in a half type, and else takes
// null.
BT_CPU_KERNEL(scatter_rows, const EmbeddingParams& p, const void* rows, const void* indices, const i64* order,
              void* table)

// The same from a table into a contiguous one, in a single pass. The indices need no sorting.
BT_CPU_KERNEL(copy_and_scatter, const EmbeddingParams& p, const void* table, const void* rows, const void* indices,
              void* out)

}  // namespace bt
