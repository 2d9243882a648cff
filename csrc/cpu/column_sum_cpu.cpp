// Memory-bound: no AVX-512 build.
#include "math/column_sum.h"

#include "cpu/block.h"
#include "cpu/threads.h"

namespace bt::cpu::BT_ISA {

void column_sum(const ColumnSumParams& p, const void* partials, void* out) {
  with_arithmetic_type(p.partials.dtype, [&]<typename A>(A) {
    constexpr i64 kPiece = 256;
    parallel_for(ceil_div(p.width, kPiece), p.chunks * kPiece, [&](i64 begin, i64 end) {
      for (i64 first = begin * kPiece; first < lesser(end * kPiece, p.width); first += kPiece) {
        const i64 n = lesser(kPiece, p.width - first);
        alignas(64) A sums[kPiece] = {};
        for (i64 chunk = 0; chunk < p.chunks; ++chunk) {
          const A* row = static_cast<const A*>(partials) + offset(p.partials, chunk) + first;
          for_lanes<A>(n, [&](i64 i, auto count) BT_INLINE { store(sums + i, load(sums + i) + load(row + i, count)); });
        }
        write_row(sums, n, advance(out, p.out.dtype, first), p.out.dtype);
      }
    });
  });
}

}  // namespace bt::cpu::BT_ISA
