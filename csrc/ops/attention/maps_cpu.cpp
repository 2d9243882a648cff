// Memory-bound: no AVX-512 build.
#include "ops/attention/maps.h"

#include "cpu/block.h"
#include "cpu/lanes.h"
#include "cpu/threads.h"

namespace bt::cpu::BT_ISA {
namespace {

constexpr i64 kStrip = 256;

// One line of the grid is summed at a time, which keeps the sums short.
template <typename T>
void strip_moments(const MomentsParams& p, const T* map, i64 keys, T* mass, T* centroid) {
  using A = Acc<T>;
  using V = Vec<A>;
  alignas(64) A total[kStrip] = {}, down[kStrip] = {}, across[kStrip] = {}, pairs[2 * kStrip];
  const i64 stride = p.map.stride[1], width = p.grid_w;
  for (i64 y = 0; y < p.grid_h; ++y, map += width * stride) {
    for_lanes<A>(keys, [&](i64 i, auto count) BT_INLINE {
      V line(0), weighted(0), x(0);
      for (i64 column = 0; column < width; ++column, x = x + V(1)) {
        const V value = load(map + column * stride + i, count);
        line = line + value;
        weighted = math::fma(value, x, weighted);
      }
      store(total + i, load(total + i) + line);
      store(down + i, math::fma(line, V(A(y)), load(down + i)));
      store(across + i, load(across + i) + weighted);
    });
  }
  for (i64 i = 0; i < keys; ++i) {
    pairs[2 * i] = total[i] == 0 ? 0 : down[i] / total[i];
    pairs[2 * i + 1] = total[i] == 0 ? 0 : across[i] / total[i];
  }
  write_row(total, keys, mass, p.map.dtype);
  write_row(pairs, 2 * keys, centroid, p.map.dtype);
}

}  // namespace

void token_moments(const MomentsParams& p, const void* map, void* mass, void* centroid) {
  const i64 strips = ceil_div(p.keys, kStrip);
  with_storage_type(p.map.dtype, [&]<typename T>(T) {
    parallel_tasks(p.batch * strips, p.grid_h * p.grid_w * min(p.keys, kStrip), [&](i64 task) {
      const i64 b = task / strips, first = task % strips * kStrip, at = b * p.keys + first;
      strip_moments(p, static_cast<const T*>(map) + offset(p.map, b) + first, min(kStrip, p.keys - first),
                    static_cast<T*>(mass) + at, static_cast<T*>(centroid) + 2 * at);
    });
  });
}

void slot_mask(const SlotMaskParams& p, const void* x, u8* mask) {
  with_arithmetic_type(p.dtype, [&]<typename A>(A) {
    parallel_for(ceil_div(p.count, kStrip), kStrip, [&](i64 begin, i64 end) {
      alignas(64) A staging[kStrip];
      for (i64 i = begin * kStrip; i < end * kStrip; i += kStrip) {
        const i64 n = min(kStrip, p.count - i);
        const A* values = read_row(advance(x, p.dtype, p.first + i * p.step), p.dtype, p.step, n, staging);
        u8* to = mask + i;
        for (i64 j = 0; j < n; ++j) to[j] = values[j] > A(0.5);
      }
    });
  });
}

void causal_rows(const CausalRowParams& p, const void* position, u8* mask) {
  parallel_for(p.rows, p.length / 16, [&](i64 begin, i64 end) {
    for (i64 row = begin; row < end; ++row) {
      const i64 kept = max<i64>(min(read_index(position, p.position, row), p.length - 1), -1) + 1;
      std::memset(mask + row * p.length, 1, kept);
      std::memset(mask + row * p.length + kept, 0, p.length - kept);
    }
  });
}

}  // namespace bt::cpu::BT_ISA
