#include "ops/rope/rope.h"

#include "cpu/block.h"
#include "cpu/threads.h"
#include "cpu/vec_math.h"

namespace bt::cpu::BT_ISA {
namespace {

template <typename T, typename A>
BT_FN void rotate_halves(const T* x, const A* cos, const A* sin, i64 pairs, T* y) {
  for_lanes<A>(pairs, [=](i64 i, auto count) BT_INLINE {
    const Vec<A> a = load(x + i, count), b = load(x + pairs + i, count);
    const Vec<A> c = load(cos + i, count), s = load(sin + i, count);
    store(y + i, at::vec::fmsub(a, c, b * s), count);
    store(y + pairs + i, math::fma(b, c, a * s), count);
  });
}

// The tables hold (cos, cos) and (-sin, sin) for each pair.
template <typename T, typename A>
BT_FN void rotate_neighbours(const T* x, const A* cos, const A* sin, i64 pairs, T* y) {
  for_lanes<A>(2 * pairs, [=](i64 i, auto count) BT_INLINE {
    const Vec<A> v = load(x + i, count);
    store(y + i, math::fma(v, load(cos + i, count), swap_pairs(v) * load(sin + i, count)), count);
  });
}

template <typename T, typename A = Acc<T>>
void rotate(const RopeParams& p, const T* xs, const void* cosines, const void* sines, T* ys) {
  const i64 pairs = p.pairs, padded = round_up(pairs, kLanes<A>);
  parallel_for(p.batch * p.length, p.heads * p.width, [&](i64 begin, i64 end) {
    const Scratch<A> scratch(6 * padded);
    A* const doubled_cos = scratch + 2 * padded;
    A* const doubled_sin = scratch + 4 * padded;
    for (i64 token = begin; token < end; ++token) {
      const i64 b = token / p.length, l = token % p.length;
      const auto table_row = [&](const void* table, const Operand& t, A* spare) {
        return read_row(advance(table, t.dtype, offset(t, b, l)), t.dtype, t.step, pairs, spare);
      };
      const A* cos = table_row(cosines, p.cos, scratch);
      const A* sin = table_row(sines, p.sin, scratch + padded);
      for (i64 i = 0; p.interleaved && i < pairs; ++i) {
        doubled_cos[2 * i] = doubled_cos[2 * i + 1] = cos[i];
        doubled_sin[2 * i] = -sin[i];
        doubled_sin[2 * i + 1] = sin[i];
      }
      for (i64 h = 0; h < p.heads; ++h) {
        const T* x = xs + offset(p.x, b, l, h);
        T* y = ys + offset(p.y, b, l, h);
        p.interleaved ? rotate_neighbours(x, doubled_cos, doubled_sin, pairs, y) : rotate_halves(x, cos, sin, pairs, y);
        if (p.width > 2 * pairs) std::memcpy(y + 2 * pairs, x + 2 * pairs, (p.width - 2 * pairs) * sizeof(T));
      }
    }
  });
}

}  // namespace

void rope(const RopeParams& p, const void* x, const void* cos, const void* sin, void* y) {
  with_storage_type(p.x.dtype,
                    [&]<typename T>(T) { rotate(p, static_cast<const T*>(x), cos, sin, static_cast<T*>(y)); });
}

}  // namespace bt::cpu::BT_ISA
