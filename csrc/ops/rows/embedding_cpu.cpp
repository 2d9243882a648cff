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
      char* const to = static_cast<char*>(advance(rows, dtype, offset(p.rows, i)));
      // Whole cache lines go by vectors: for a few kilobytes, memcpy's string instruction starts slowly.
      const i64 bytes = p.table.step == 1 ? p.width * size_of(dtype) / 64 * 64 : 0, done = bytes / size_of(dtype);
      const void* next =
          advance(table, dtype, offset(p.table, read_index(indices, p.index_dtype, lesser(i + 1, end - 1))));
      for (i64 at = 0; at < bytes; at += 64) {
        __builtin_prefetch(static_cast<const char*>(next) + at, 0, 2);
        BT_UNROLLED
        for (i64 part = at; part < at + 64; part += sizeof(Vec<float>))
          Vec<float>::loadu(static_cast<const char*>(entry) + part).store(to + part);
      }
      if (done < p.width)
        copy_row(advance(entry, dtype, done), dtype, p.table.step, p.width - done, to + bytes, dtype, 1);
    }
  });
}

// An entry belongs to one thread: by its number, or if the indices are sorted, by where its run starts. Neighbours go
// together, since the processor reads ahead into the next entry, and would take it from another core.
void scatter_rows(const EmbeddingParams& p, const void* rows, const void* indices, const i64* order, void* table) {
  const auto index = [&](i64 i) { return read_index(indices, p.index_dtype, i); };
  const i64 owners = thread_count();
  with_arithmetic_type(p.table.dtype, [&]<typename A>(A) {
    parallel_for(order ? p.count : owners, order ? p.width : p.count * p.width / owners, [&](i64 begin, i64 end) {
      const Scratch<A> spare(round_up(p.width, kLanes<A>));
      for (i64 first = order ? begin : 0; first < (order ? end : p.count); ++first) {
        const i64 entry = index(first), owner = order ? 0 : i64(u32(entry / 16) % u32(owners));
        if (order ? first > 0 && index(first - 1) == entry : owner < begin || owner >= end) continue;
        void* const to = advance(table, p.table.dtype, offset(p.table, entry));
        if (p.op == kScatter) {
          copy_row(advance(rows, p.rows.dtype, offset(p.rows, first)), p.rows.dtype, 1, p.width, to, p.table.dtype,
                   p.table.step);
          continue;
        }
        A* const sums = const_cast<A*>(read_row<A>(to, p.table.dtype, p.table.step, p.width, spare));
        for (i64 i = first; i == first || (order && i < p.count && index(i) == entry); ++i) {
          with_storage_type<A>(p.rows.dtype, [&]<typename T>(T) {
            const T* row = static_cast<const T*>(rows) + offset(p.rows, order ? order[i] : i);
            for_lanes<A>(p.width, [=](i64 j, auto count) BT_INLINE {
              store(sums + j, load(sums + j, count) + load(row + j, count), count);
            });
          });
        }
        if (sums == spare) write_row(sums, p.width, to, p.table.dtype, p.table.step);
      }
    });
  });
}

}  // namespace bt::cpu::BT_ISA
