// Memory-bound: no AVX-512 build.
#include "ops/attention/kv_cache.h"

#include "cpu/block.h"
#include "cpu/threads.h"

namespace bt::cpu::BT_ISA {

void append(const AppendParams& p, const void* k, const void* v, const void* start, const void* offsets,
            const void* block_table, void* k_cache, void* v_cache) {
  parallel_for(source_rows(p), p.heads * (p.k.width + p.v.width), [&](i64 begin, i64 end) {
    for (i64 token = begin; token < end; ++token) {
      const i64 b = token / p.length, l = token % p.length;
      const Destination to = destination_of(p, {start, offsets, block_table}, b, l);
      if (!to.exists) continue;
      const auto copy = [&](const AppendOperands& t, const void* source, void* cache) {
        for (i64 h = 0; h < p.heads && t.width > 0; ++h) {
          copy_row(advance(source, t.source.dtype, offset(t.source, b, l, h)), t.source.dtype, t.source.step, t.width,
                   advance(cache, t.cache.dtype, offset(t.cache, to.slot.block, to.slot.row, h)), t.cache.dtype,
                   t.cache.step);
        }
      };
      copy(p.k, k, k_cache);
      copy(p.v, v, v_cache);
    }
  });
}

}  // namespace bt::cpu::BT_ISA
