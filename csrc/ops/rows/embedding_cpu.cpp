// Memory-bound: no AVX-512 build.
#include "ops/rows/embedding.h"

#include "cpu/block.h"
#include "cpu/threads.h"

namespace bt::cpu::BT_ISA {

void embedding(const EmbeddingParams& p, const void* table, const void* indices, void* rows) {
  const DType dtype = p.table.dtype;
  parallel_for(p.count, p.width, [&](i64 begin, i64 end) {
    for (i64 i = begin; i < end; ++i) {
      const void* entry = advance(table, dtype, offset(p.table, read_index(indices, p.index_dtype, i)));
      copy_row(entry, dtype, p.table.step, p.width, advance(rows, dtype, offset(p.rows, i)), dtype, 1);
    }
  });
}

// A run of equal indices belongs to the thread that has its start: no atomics, and one rounding.
void embedding_backward(const EmbeddingParams& p, const void* rows, const void* sorted, const i64* order, void* table) {
  const DType dtype = p.table.dtype;
  const auto index = [&](i64 i) { return read_index(sorted, p.index_dtype, i); };
  with_storage_type(dtype, [&]<typename T>(T) {
    using A = Acc<T>;
    parallel_for(p.count, p.width, [&](i64 begin, i64 end) {
      const Scratch<A> scratch(round_up(p.width, kLanes<A>));
      A* sums = scratch;
      for (i64 first = begin; first < end; ++first) {
        if (first > 0 && index(first - 1) == index(first)) continue;
        fill<A>(sums, round_up(p.width, kLanes<A>), 0);
        for (i64 i = first; i < p.count && index(i) == index(first); ++i) {
          const T* row = static_cast<const T*>(rows) + offset(p.rows, order[i]);
          for_lanes<A>(p.width,
                       [=](i64 j, auto count) BT_INLINE { store(sums + j, load(sums + j) + load(row + j, count)); });
        }
        write_row(sums, p.width, advance(table, dtype, offset(p.table, index(first))), dtype);
      }
    });
  });
}

}  // namespace bt::cpu::BT_ISA
