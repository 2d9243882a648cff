#pragma once
#include "gpu/memory.h"
#include "ops/attention/kv_cache.h"

namespace bt {
namespace gpu {

// A thread copies a pack of k and the same pack of v.
struct Append {
  typedef AppendParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = kFlatThreads;

  static BT_FN void run(Place at, BT_SHARED Shared&, BT_CONSTANT Params& p, BT_GLOBAL const void* k,
                        BT_GLOBAL const void* v, BT_GLOBAL const void* starts, BT_GLOBAL void* k_cache,
                        BT_GLOBAL void* v_cache) {
    Cell cell = flat_cell(at, max(p.k.width, p.v.width));
    const i64 h = pop_index(cell.row, p.heads), l = pop_index(cell.row, p.length), b = cell.row;
    if (b >= p.batch) return;
    const i64 start = read_index(starts, p.start, b);
    if (start < 0 || start > p.capacity - p.length) {
      if (l + h + cell.column == 0)
        report(at, "brotensor::kv_cache_append: start must leave room in the cache, got ", start);
      return;
    }
    copy(k, span(p.k.source, offset(p.k.source, b, l, h), cell.column, p.k.width), k_cache,
         span(p.k.cache, offset(p.k.cache, b, start + l, h), cell.column, p.k.width));
    copy(v, span(p.v.source, offset(p.v.source, b, l, h), cell.column, p.v.width), v_cache,
         span(p.v.cache, offset(p.v.cache, b, start + l, h), cell.column, p.v.width));
  }
};

BT_KERNEL(Append)

}  // namespace gpu
}  // namespace bt
