#include "ops/rows/best.h"

#include "cpu/best.h"
#include "cpu/block.h"
#include "cpu/threads.h"

namespace bt::cpu::BT_ISA {

void best_of_rows(const BestParams& p, const void* xs, void* values, i64* indices) {
  with_storage_type(p.x.dtype, [&]<typename T>(T) {
    using A = Acc<T>;
    parallel_for(p.rows, p.width + 32 * p.k, [&](i64 begin, i64 end) {
      const Scratch<A> spare(round_up(p.width, kLanes<A>));
      const Scratch<Ranked<A>> best(room_for_best(p.width, p.k));
      for (i64 row = begin; row < end; ++row) {
        const T* stored = static_cast<const T*>(xs) + offset(p.x, row);
        const A* x = read_row<A>(stored, p.x.dtype, p.x.step, p.width, spare);
        if (p.k == 1) {
          best[0].index = first_best(x, p.width);
        } else {
          keep_best<A>(x, p.width, p.k, best);
          std::sort(best + 0, best + p.k, ranks_before);
        }
        for (i64 i = 0; i < p.k; ++i) {
          indices[row * p.k + i] = best[i].index;
          if (p.with_values) static_cast<T*>(values)[row * p.k + i] = stored[best[i].index * p.x.step];
        }
      }
    });
  });
}

}  // namespace bt::cpu::BT_ISA
