#include "ops/rope/rope.h"

#include <numbers>

#include "cpu/block.h"
#include "cpu/lanes.h"
#include "cpu/threads.h"

namespace bt::cpu::BT_ISA {
namespace {

template <bool kInverse = false, typename T, typename Table>
BT_FN void rotate_halves(const T* x, const Table* cos, const Table* sin, i64 pairs, T* y) {
  using A = Acc<T>;
  for_lanes<A>(pairs, [=](i64 i, auto count) BT_INLINE {
    const Vec<A> a = load(x + i, count), b = load(x + pairs + i, count);
    const Vec<A> c = load(cos + i, count), s = kInverse ? load(sin + i, count).neg() : load(sin + i, count);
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

template <typename A>
struct Angles {
  const A *cos, *sin;
};

template <typename A>
BT_FN const A* table_row(const void* table, const Operand& t, i64 first, i64 pairs, A* staging) {
  return read_row(advance(table, t.dtype, first), t.dtype, t.step, pairs, staging);
}

// angles_of(b, l, h, spare) gives the angles of a head, and may use four padded rows of `staging`. Unless they are
// `per_head`, it is asked once for each token.
template <typename T, typename A = Acc<T>>
void rotate(const RopeParams& p, const void* xs, void* ys, bool per_head,
            c10::function_ref<Angles<A>(i64, i64, i64, A*)> angles_of) {
  const i64 pairs = p.pairs, padded = round_up(pairs, kLanes<A>);
  const A sign = p.inverse ? -1 : 1;
  parallel_for(p.batch * p.length, p.heads * p.width, [&](i64 begin, i64 end) {
    const Scratch<A> scratch(8 * padded);
    A* const own_cos = scratch + 4 * padded;
    A* const own_sin = scratch + 6 * padded;
    const auto prepare = [=](Angles<A> from) BT_INLINE {
      if (!p.interleaved && !p.inverse) return from;
      for_lanes<A>(pairs, [=](i64 i, auto count) BT_INLINE {
        const Vec<A> sin = load(from.sin + i, count) * Vec<A>(sign);
        if (!p.interleaved) return store(own_sin + i, sin);
        const Vec<A> cos = load(from.cos + i, count);
        const auto cosines = zip(cos, cos), sines = zip(sin.neg(), sin);
        store(own_cos + 2 * i, cosines.first);
        store(own_cos + 2 * i + kLanes<A>, cosines.second);
        store(own_sin + 2 * i, sines.first);
        store(own_sin + 2 * i + kLanes<A>, sines.second);
      });
      return Angles<A>{p.interleaved ? own_cos : from.cos, own_sin};
    };
    for (i64 token = begin; token < end; ++token) {
      const i64 b = token / p.length, l = token % p.length;
      Angles<A> by = {};
      for (i64 h = 0; h < p.heads; ++h) {
        if (h == 0 || per_head) by = prepare(angles_of(b, l, h, scratch));
        const T* x = static_cast<const T*>(xs) + offset(p.x, b, l, h);
        T* y = static_cast<T*>(ys) + offset(p.y, b, l, h);
        if (p.interleaved) {
          rotate_neighbours(x, by.cos, by.sin, pairs, y);
        } else {
          rotate_halves(x, by.cos, by.sin, pairs, y);
        }
        if (p.width > 2 * pairs) std::memcpy(y + 2 * pairs, x + 2 * pairs, (p.width - 2 * pairs) * sizeof(T));
      }
    }
  });
}

// Angles that serve only one head are not worth converting first.
template <typename T, typename Table>
void rotate_by_stored(const RopeTablesParams& tables, const T* x, const Table* cos, const Table* sin, T* y) {
  const RopeParams& p = tables.base;
  parallel_for(p.batch * p.length, p.heads * p.width, [&](i64 begin, i64 end) {
    const RopeTablesParams own = tables;  // a local copy, which stores cannot alias
    const i64 pairs = own.base.pairs, rest = own.base.width - 2 * pairs;
    for (i64 token = begin; token < end; ++token) {
      const i64 b = token / p.length, l = token % p.length;
      for (i64 h = 0; h < own.base.heads; ++h) {
        const T* from = x + offset(own.base.x, b, l, h);
        T* to = y + offset(own.base.y, b, l, h);
        const Table *c = cos + offset(own.cos, b, l, h), *s = sin + offset(own.sin, b, l, h);
        if (own.base.inverse) {
          rotate_halves<true>(from, c, s, pairs, to);
        } else {
          rotate_halves(from, c, s, pairs, to);
        }
        if (rest > 0) std::memcpy(to + 2 * pairs, from + 2 * pairs, rest * sizeof(T));
      }
    }
  });
}

template <typename A, typename Source>
void rotate_by(const RopeParams& p, const void* x, void* y, bool per_head, const Source& angles_of) {
  with_storage_type<A>(p.x.dtype, [&]<typename T>(T) { rotate<T, A>(p, x, y, per_head, angles_of); });
}

template <typename A>
void compute_angles(const u64* __restrict frequencies, i64 position, i64 pairs, A* __restrict cos, A* __restrict sin) {
  for (i64 i = 0; i < pairs; ++i) {
    const u64 phase = u64(position) * frequencies[i];
    if constexpr (std::is_same_v<A, float>) {
      const Direction to = direction_of(phase);
      cos[i] = to.cos;
      sin[i] = to.sin;
    } else {
      const double angle = double(i64(phase)) * 0x1p-63 * std::numbers::pi;
      cos[i] = std::cos(angle);
      sin[i] = std::sin(angle);
    }
  }
}

}  // namespace

void rope_tables(const RopeTablesParams& p, const void* x, const void* cos, const void* sin, void* y) {
  with_arithmetic_type(p.base.x.dtype, [&]<typename A>(A) {
    if (differ_by_head(p) && !p.base.interleaved && p.cos.dtype == p.sin.dtype && p.cos.step == 1 && p.sin.step == 1) {
      return with_storage_type<A>(p.base.x.dtype, [&]<typename T>(T) {
        with_storage_type<A>(p.cos.dtype, [&]<typename Table>(Table) {
          rotate_by_stored(p, static_cast<const T*>(x), static_cast<const Table*>(cos), static_cast<const Table*>(sin),
                           static_cast<T*>(y));
        });
      });
    }
    const i64 pairs = p.base.pairs, padded = round_up(pairs, kLanes<A>);
    rotate_by<A>(p.base, x, y, differ_by_head(p), [&](i64 b, i64 l, i64 h, A* staging) -> Angles<A> {
      return {table_row(cos, p.cos, offset(p.cos, b, l, h), pairs, staging),
              table_row(sin, p.sin, offset(p.sin, b, l, h), pairs, staging + padded)};
    });
  });
}

void rope_axes(const RopeAxesParams& p, const void* x, const void* cos, const void* sin, const void* positions,
               void* y) {
  with_arithmetic_type(p.base.x.dtype, [&]<typename A>(A) {
    const i64 pairs = p.base.pairs, padded = round_up(pairs, kLanes<A>);
    const Scratch<A> axes(padded);
    for (i64 i = 0; i < padded; ++i) axes[i] = A(axis_of(p, int(i)));
    const auto gather = [&](const void* table, const Operand& t, const i64* rows, A* to, A* staging) {
      const A* mixed = table_row(table, t, offset(t, rows[0]), pairs, to);
      for (int axis = 1; axis < 3; ++axis) {
        if (rows[axis] == rows[0]) continue;  // as for every token of text
        const A* other = table_row(table, t, offset(t, rows[axis]), pairs, staging);
        for_lanes<A>(pairs, [&](i64 i, auto count) BT_INLINE {
          store(to + i,
                math::select(load(axes + i) == Vec<A>(A(axis)), load(other + i, count), load(mixed + i, count)));
        });
        mixed = to;
      }
      return mixed;
    };
    rotate_by<A>(p.base, x, y, false, [&](i64 b, i64 l, i64, A* staging) -> Angles<A> {
      const i64 rows[] = {position_of(p, positions, 0, b, l), position_of(p, positions, 1, b, l),
                          position_of(p, positions, 2, b, l)};
      return {gather(cos, p.cos, rows, staging, staging + padded),
              gather(sin, p.sin, rows, staging + 2 * padded, staging + 3 * padded)};
    });
  });
}

void rope_computed(const RopeComputedParams& p, const void* x, const void* offsets, void* y) {
  with_arithmetic_type(p.base.x.dtype, [&]<typename A>(A) {
    const i64 pairs = p.base.pairs, padded = round_up(pairs, kLanes<A>);
    const Scratch<u64> frequencies(pairs);
    fill_frequencies(value_of<double>(p.ratio), 0, pairs, frequencies);
    rotate_by<A>(p.base, x, y, false, [&](i64 b, i64 l, i64, A* staging) -> Angles<A> {
      compute_angles<A>(frequencies, i64(u64(read_index(offsets, p.offsets, b)) + u64(l)), pairs, staging,
                        staging + padded);
      return {staging, staging + padded};
    });
  });
}

}  // namespace bt::cpu::BT_ISA
