// Rows are a few values long, so lanes run through them as through one array. The constants then repeat every `dims`
// vectors.
#include "ops/audio/fsq.h"

#include "cpu/block.h"
#include "cpu/threads.h"

namespace bt::cpu::BT_ISA {
namespace {

constexpr i64 kStrip = 1024;

template <typename A>
void fill_scales(const FsqParams& p, FsqScale<Vec<A>>* scales) {
  for (int v = 0, d = 0; v < p.dims; ++v) {
    A lanes[4][kLanes<A>];
    for (int i = 0; i < kLanes<A>; ++i, d = d + 1 < p.dims ? d + 1 : 0) {
      const FsqLevel& level = p.level[d];
      lanes[0][i] = value_of<A>(level.range);
      lanes[1][i] = value_of<A>(level.shift);
      lanes[2][i] = level.count % 2 ? 0 : 0.5;
      lanes[3][i] = level.count / 2;
    }
    scales[v] = {load(lanes[0]), load(lanes[1]), load(lanes[2]), load(lanes[3])};
  }
}

}  // namespace

void fsq_quantize(const FsqParams& p, const void* grad, const void* x, void* out, i64* indices) {
  const i64 dims = p.dims, height = kStrip / dims;
  with_arithmetic_type(p.dtype, [&]<typename A>(A) {
    parallel_for(ceil_div(p.rows, height), 4 * kStrip, [&](i64 begin, i64 end) {
      FsqScale<Vec<A>> scales[kMaxFsqDims];
      fill_scales<A>(p, scales);
      alignas(64) A inputs[kStrip], results[kStrip], digits[kStrip];
      for (i64 top = begin * height; top < min(end * height, p.rows); top += height) {
        const i64 rows = min(height, p.rows - top), n = rows * dims;
        const A* values = read_row(advance(x, p.dtype, top * dims), p.dtype, 1, n, inputs);
        const A* grads = grad ? read_row(advance(grad, p.dtype, top * dims), p.dtype, 1, n, results) : nullptr;
        i64 turn = 0;
        for_lanes<A>(n, [&](i64 i, auto count) BT_INLINE {
          if (grads) {
            store(results + i, load(grads + i, count) * fsq_slope(load(values + i, count), scales[turn]));
          } else {
            const FsqCode<Vec<A>> code = fsq_code(load(values + i, count), scales[turn]);
            store(results + i, code.value);
            store(digits + i, code.digit);
          }
          turn = turn + 1 < dims ? turn + 1 : 0;
        });
        write_row(results, n, advance(out, p.dtype, top * dims), p.dtype);
        for (i64 row = 0; row < rows && !grad; ++row) {
          i64 index = 0;
          for (i64 d = dims - 1; d >= 0; --d) index = index * p.level[d].count + i64(digits[row * dims + d]);
          indices[top + row] = index;
        }
      }
    });
  });
}

}  // namespace bt::cpu::BT_ISA
