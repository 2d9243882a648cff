// Memory-bound: no AVX-512 build.
#include "ops/rows/embedding.h"

#include <algorithm>

#include "cpu/block.h"
#include "cpu/threads.h"

namespace bt::cpu::BT_ISA {
namespace {

BT_FN Block row_of(const void* data, const Operand& t, i64 row) { return matrix(data, t).at(row, 0); }

// Whole cache lines go by vectors, as memcpy's string instruction starts slowly. Meanwhile it asks for the next row.
BT_FN void copy_entry(const Block& from, const void* next, i64 width, void* out, DType dtype) {
  const i64 bytes = from.step == 1 && from.dtype == dtype ? width * size_of(dtype) / 64 * 64 : 0;
  const char* const source = static_cast<const char*>(from.data);
  char* const to = static_cast<char*>(out);
  for (i64 at = 0; at < bytes; at += 64) {
    __builtin_prefetch(static_cast<const char*>(next) + at, 0, 2);
    BT_UNROLLED
    for (i64 part = at; part < at + 64; part += sizeof(Vec<float>)) Vec<float>::loadu(source + part).store(to + part);
  }
  if (bytes < width * size_of(dtype))
    copy_row(source + bytes, from.dtype, from.step, width - bytes / size_of(dtype), to + bytes, dtype, 1);
}

// sums = before + row. The row has a unit step.
template <typename A>
BT_FN void add_row(const A* before, const Block& row, i64 width, A* sums) {
  with_storage_type<A>(row.dtype, [&]<typename T>(T) {
    for_lanes<A>(width, [=, values = static_cast<const T*>(row.data)](i64 j, auto count)
                            BT_INLINE { store(sums + j, load(before + j, count) + load(values + j, count), count); });
  });
}

}  // namespace

void embedding(const EmbeddingParams& p, const void* table, const void* indices, void* rows) {
  const auto entry = [&](i64 i) { return row_of(table, p.table, read_index(indices, p.index_dtype, i)); };
  parallel_for(p.count, p.width, [&](i64 begin, i64 end) {
    for (i64 i = begin; i < end; ++i) {
      copy_entry(entry(i), entry(lesser(i + 1, end - 1)).data, p.width, advance(rows, p.rows.dtype, offset(p.rows, i)),
                 p.rows.dtype);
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
        for (i64 i = first; i == first || (order && i < p.count && index(i) == entry); ++i)
          add_row(sums, row_of(rows, p.rows, order ? order[i] : i), p.width, sums);
        if (sums == spare) write_row(sums, p.width, to, p.table.dtype, p.table.step);
      }
    });
  });
}

void copy_and_scatter(const EmbeddingParams& p, const void* table, const void* rows, const void* indices, void* out) {
  // An entry's rows form a chain, which -1 ends. For kScatter it holds only the last.
  const Scratch<i64> first(p.entries), next(p.count);
  std::fill_n(first.get(), p.entries, -1);
  for (i64 i = p.count - 1; i >= 0; --i) {
    i64& head = first[read_index(indices, p.index_dtype, i)];
    if (p.op != kScatter || head < 0) next[i] = std::exchange(head, i);
  }
  const DType dtype = p.table.dtype;
  const auto source = [&](i64 entry) {
    return first[entry] < 0 ? row_of(table, p.table, entry) : row_of(rows, p.rows, first[entry]);
  };
  with_arithmetic_type(dtype, [&]<typename A>(A) {
    parallel_for(p.entries, p.width, [&](i64 begin, i64 end) {
      const Scratch<A> spare(round_up(p.width, kLanes<A>));
      for (i64 entry = begin; entry < end; ++entry) {
        void* const to = advance(out, dtype, entry * p.width);
        if (p.op == kScatter || first[entry] < 0) {
          copy_entry(source(entry), source(lesser(entry + 1, end - 1)).data, p.width, to, dtype);
          continue;
        }
        A* const sums = dtype == DTypeOf<A>::value ? static_cast<A*>(to) : spare;
        const A* before = read_row<A>(row_of(table, p.table, entry).data, dtype, p.table.step, p.width, spare);
        for (i64 i = first[entry]; i >= 0; i = next[i], before = sums)
          add_row(before, row_of(rows, p.rows, i), p.width, sums);
        if (sums == spare) write_row(sums, p.width, to, dtype);
      }
    });
  });
}

}  // namespace bt::cpu::BT_ISA
