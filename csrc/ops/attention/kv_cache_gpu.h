#pragma once
#include "gpu/collectives.h"
#include "gpu/memory.h"
#include "ops/attention/kv_cache.h"

namespace bt {
namespace gpu {

// A call with packed rows or pages is checked first, and then writes everything or nothing.
BT_FN bool is_checked_first(BT_CONSTANT AppendParams& p) { return is_packed(p) || is_paged(p.pages); }

BT_FN bool check_room(Place at, BT_CONSTANT AppendParams& p, i64 start, i64 rows, bool reports) {
  if (start >= 0 && start <= p.capacity - rows) return true;
  if (reports) report(at, "brotensor::kv_cache_append: start must leave room in the cache, got ", start);
  return false;
}

// One block counts the faults, with a team of threads for each sequence.
struct CheckAppend {
  typedef AppendParams Params;
  BT_CONST int kThreads = 256;
  struct Shared {
    float slots[kThreads / kWarp];
  };

  static BT_FN bool check_sequence(Place at, BT_CONSTANT Params& p, AppendIndices in, i64 b, int member, int team) {
    if (is_packed(p)) {
      const i64 first = read_index(in.offsets, p.offsets, b), end = read_index(in.offsets, p.offsets, b + 1);
      if (first < 0 || end < first || end > p.length) {
        if (member == 0)
          report(at, "brotensor::kv_cache_append: cu_seqlens must rise within k, got a fault in sequence ", b);
        return false;
      }
    }
    const i64 start = read_index(in.start, p.start, b), rows = new_rows(p, in, b);
    if (!check_room(at, p, start, rows, member == 0)) return false;
    const i64 entry =
        is_paged(p.pages) ? find_bad_entry(p.pages, in.block_table, b, start, start + rows, member, team) : -1;
    if (entry < 0) return true;
    report(at, "brotensor::kv_cache_append: block_table must name blocks of the cache, got ",
           table_entry(p.pages, in.block_table, b, entry));
    return false;
  }

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* starts,
                        BT_GLOBAL const void* offsets, BT_GLOBAL const void* block_table, BT_GLOBAL float* faults) {
    const AppendIndices in = {starts, offsets, block_table};
    const int teams = int(min(p.sequences, i64(kThreads))), team = kThreads / teams;
    float found = 0.0f;
    for (i64 b = at.rank / team; b < p.sequences; b += teams)
      found += float(!check_sequence(at, p, in, b, at.rank % team, team));
    found = reduce_block<Sum, kThreads>(at, shared.slots, found);
    if (at.rank == 0) faults[0] = found;
  }
};

// A thread copies a pack of k and the same pack of v.
struct Append {
  typedef AppendParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = kFlatThreads;

  static BT_FN void run(Place at, BT_SHARED Shared&, BT_CONSTANT Params& p, BT_GLOBAL const void* k,
                        BT_GLOBAL const void* v, BT_GLOBAL const void* starts, BT_GLOBAL const void* offsets,
                        BT_GLOBAL const void* block_table, BT_GLOBAL const float* faults, BT_GLOBAL void* k_cache,
                        BT_GLOBAL void* v_cache) {
    Cell cell = flat_cell(at, max(p.k.width, p.v.width));
    const i64 h = pop_index(cell.row, p.heads);
    if (cell.row >= source_rows(p)) return;
    const i64 l = pop_index(cell.row, p.length), b = cell.row;
    const bool may_write = is_checked_first(p)
                               ? faults[0] == 0.0f
                               : check_room(at, p, read_index(starts, p.start, b), p.length, l + h + cell.column == 0);
    if (!may_write) return;
    const Destination to = destination_of(p, AppendIndices{starts, offsets, block_table}, b, l);
    if (!to.exists) return;
    copy(k, span(p.k.source, offset(p.k.source, b, l, h), cell.column, p.k.width), k_cache,
         span(p.k.cache, offset(p.k.cache, to.slot.block, to.slot.row, h), cell.column, p.k.width));
    copy(v, span(p.v.source, offset(p.v.source, b, l, h), cell.column, p.v.width), v_cache,
         span(p.v.cache, offset(p.v.cache, to.slot.block, to.slot.row, h), cell.column, p.v.width));
  }
};

BT_KERNEL(CheckAppend)
BT_KERNEL(Append)

}  // namespace gpu
}  // namespace bt
