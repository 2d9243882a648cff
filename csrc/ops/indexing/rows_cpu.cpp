// Memory-bound: no AVX-512 build.
#include "ops/indexing/rows.h"

#include <algorithm>

#include "cpu/block.h"
#include "cpu/threads.h"

namespace bt::cpu::BT_ISA {
namespace {

BT_FN Block row_of(const void* data, const Operand& t, i64 row) { return matrix(data, t).at(row, 0); }

// An inline copy, since memcpy starts slowly for a short row. It also prefetches the row at `later`.
BT_FN void copy_bytes(const void* from, const void* later, i64 bytes, void* out) {
  const char* const source = static_cast<const char*>(from);
  char* const to = static_cast<char*>(out);
  const i64 whole = bytes & -64;
  for (i64 at = 0; at < whole; at += 64) {
    __builtin_prefetch(static_cast<const char*>(later) + at, 0, 2);
    BT_UNROLLED
    for (i64 part = at; part < at + 64; part += sizeof(Vec<float>)) Vec<float>::loadu(source + part).store(to + part);
  }
  if (whole == bytes) return;
  __builtin_prefetch(static_cast<const char*>(later) + whole, 0, 2);
  copy_few<32, 2>(to + whole, source + whole, int(bytes - whole));
}

BT_FN void copy_entry(const Block& from, const void* later, i64 width, void* to, DType dtype, i64 step = 1) {
  if (from.step == 1 && step == 1 && from.dtype == dtype)
    return copy_bytes(from.data, later, width * size_of(dtype), to);
  copy_row(from.data, from.dtype, from.step, width, to, dtype, step);
}

// How many rows ahead to prefetch: about a kilobyte.
BT_FN i64 prefetch_distance(const EmbeddingParams& p) { return std::clamp<i64>(256 / p.width, 1, 16); }

// sums = before + row. The row has a unit step.
template <typename A>
BT_FN void add_row(const A* before, const Block& row, i64 width, A* sums) {
  with_storage_type<A>(row.dtype, [&]<typename T>(T) {
    for_lanes<A>(width, [=, values = static_cast<const T*>(row.data)](i64 j, auto count)
                            BT_INLINE { store(sums + j, load(before + j, count) + load(values + j, count), count); });
  });
}

}  // namespace

void embedding(const EmbeddingParams& call, const void* table, const void* indices, void* rows) {
  parallel_for(call.count, call.width, [&](i64 begin, i64 end) {
    const EmbeddingParams p = call;  // a local copy, which stores cannot alias
    const auto entry = [&](i64 i) BT_INLINE { return row_of(table, p.table, read_index(indices, p.index_dtype, i)); };
    for (i64 i = begin, ahead = prefetch_distance(p); i < end; ++i) {
      copy_entry(entry(i), entry(min(i + ahead, end - 1)).data, p.width,
                 advance(rows, p.table.dtype, offset(p.rows, i)), p.table.dtype);
    }
  });
}

// Each entry of the table is written by one thread, chosen by the entry's number, or if the indices are sorted, by
// where its run starts. Sixteen neighbouring entries have the same thread, or one core's prefetcher would take the next
// entry from another. Short rows cost less than choosing a thread, so one thread has them all.
void scatter_rows(const EmbeddingParams& call, const void* rows, const void* indices, const i64* order, void* table) {
  const i64 owners = call.width < 32 ? 1 : thread_count(), tasks = order ? call.count : owners;
  with_arithmetic_type(call.table.dtype, [&]<typename A>(A) {
    parallel_for(tasks, call.count * call.width / tasks, [=](i64 begin, i64 end) {
      const EmbeddingParams p = call;  // a local copy, which stores cannot alias
      const auto index = [&](i64 i) BT_INLINE { return read_index(indices, p.index_dtype, i); };
      const i64 ahead = prefetch_distance(p);
      const Scratch<A> staging(round_up(p.width, kLanes<A>));
      for (i64 first = order ? begin : 0; first < (order ? end : p.count); ++first) {
        const i64 entry = index(first), owner = order || owners == 1 ? 0 : i64(u32(entry / 16) % u32(owners));
        if (order ? first > 0 && index(first - 1) == entry : owner < begin || owner >= end) continue;
        void* const to = advance(table, p.table.dtype, offset(p.table, entry));
        if (owners == 1) __builtin_prefetch(row_of(table, p.table, index(min(first + ahead, p.count - 1))).data);
        if (p.op == kScatter) {
          const Block row = row_of(rows, p.rows, first);
          copy_entry(row, row.data, p.width, to, p.table.dtype, p.table.step);
          continue;
        }
        A* const sums = const_cast<A*>(read_row<A>(to, p.table.dtype, p.table.step, p.width, staging));
        for (i64 i = first; i == first || (order && i < p.count && index(i) == entry); ++i)
          add_row(sums, row_of(rows, p.rows, order ? order[i] : i), p.width, sums);
        if (sums == staging) write_row(sums, p.width, to, p.table.dtype, p.table.step);
      }
    });
  });
}

void copy_and_scatter(const EmbeddingParams& p, const void* table, const void* rows, const void* indices, void* out) {
  // Each entry has a linked list of its rows, which -1 ends. For kScatter it holds only the last.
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
      const Scratch<A> staging(round_up(p.width, kLanes<A>));
      for (i64 entry = begin; entry < end; ++entry) {
        void* const to = advance(out, dtype, entry * p.width);
        if (p.op == kScatter || first[entry] < 0) {
          copy_entry(source(entry), source(min(entry + 1, end - 1)).data, p.width, to, dtype);
          continue;
        }
        A* const sums = dtype == DTypeOf<A>::value ? static_cast<A*>(to) : staging;
        const A* before = read_row<A>(row_of(table, p.table, entry).data, dtype, p.table.step, p.width, staging);
        for (i64 i = first[entry]; i >= 0; i = next[i], before = sums)
          add_row(before, row_of(rows, p.rows, i), p.width, sums);
        if (sums == staging) write_row(sums, p.width, to, dtype);
      }
    });
  });
}

}  // namespace bt::cpu::BT_ISA
