// Memory-bound: no AVX-512 build.
#include "ops/attention/merge.h"

#include "cpu/lanes.h"
#include "cpu/threads.h"

namespace bt::cpu::BT_ISA {
namespace {

template <typename A>
struct MergedRow {
  i64 index, batch, token, head;
  A weight_a, weight_b, lse;

  BT_FN i64 in(const Operand& t) const { return offset(t, batch, token, head); }
};

// Calls body(row) for each row. The weights of a vector of rows are worked out together.
template <typename A>
void for_rows(const MergeParams& p, const void* lse_a, const void* lse_b,
              c10::function_ref<void(const MergedRow<A>&)> body) {
  using V = Vec<A>;
  parallel_for(p.rows, 3 * p.width, [&](i64 begin, i64 end) {
    MergedRow<A> rows[kLanes<A>],
        next = {begin, begin / p.heads / p.length, begin / p.heads % p.length, begin % p.heads, 0, 0, 0};
    while (next.index < end) {
      alignas(64) A of_a[kLanes<A>] = {}, of_b[kLanes<A>] = {}, joined[kLanes<A>];
      const int count = int(min<i64>(kLanes<A>, end - next.index));
      for (int i = 0; i < count; ++i) {
        rows[i] = next;
        of_a[i] = static_cast<const A*>(lse_a)[next.in(p.lse_a)];
        of_b[i] = static_cast<const A*>(lse_b)[next.in(p.lse_b)];
        ++next.index;
        if (++next.head < p.heads) continue;
        next.head = 0;
        if (++next.token < p.length) continue;
        next.token = 0;
        ++next.batch;
      }
      const V none(-kInfinity<A>);
      const V a = math::select(load(of_a) == V(kInfinity<A>), none, load(of_a));
      const V b = math::select(load(of_b) == V(kInfinity<A>), none, load(of_b));
      const V top = max_per_lane(a, b), shift = math::select(top == none, V(0), top);
      const V share_a = math::exp_of_negative(a - shift), share_b = math::exp_of_negative(b - shift);
      const V total = share_a + share_b, is_empty = total == V(0), divisor = math::select(is_empty, V(1), total);
      store(of_a, share_a / divisor);
      store(of_b, share_b / divisor);
      store(joined, math::select(is_empty, none, shift + math::log(divisor)));
      for (int i = 0; i < count; ++i) {
        rows[i].weight_a = of_a[i];
        rows[i].weight_b = of_b[i];
        rows[i].lse = joined[i];
        body(rows[i]);
      }
    }
  });
}

template <typename Body>
BT_FN void with_types(const MergeParams& p, Body&& body) {
  with_storage_type(p.a.dtype, [&]<typename T>(T) {
    with_storage_type<Acc<T>>(p.b.dtype, [&]<typename U>(U) { body(T{}, U{}, Acc<T>{}); });
  });
}

template <typename T, typename Count>
BT_FN Vec<Acc<T>> load_part(const T* values, Acc<T> weight, Count count) {
  return weight == 0 ? Vec<Acc<T>>(0) : load(values, count);
}

}  // namespace

void merge_parts(const MergeParams& p, const void* a, const void* lse_a, const void* b, const void* lse_b, void* out,
                 void* lse) {
  with_types(p, [&]<typename T, typename U, typename A>(T, U, A) {
    for_rows<A>(p, lse_a, lse_b, [&](const MergedRow<A>& row) {
      const T* of_a = static_cast<const T*>(a) + row.in(p.a);
      const U* of_b = static_cast<const U*>(b) + row.in(p.b);
      T* to = static_cast<T*>(out) + row.index * p.width;
      const A wa = row.weight_a, wb = row.weight_b;
      for_lanes<A>(p.width, [=](i64 d, auto count) BT_INLINE {
        store(to + d,
              math::fma(load_part(of_a + d, wa, count), Vec<A>(wa), load_part(of_b + d, wb, count) * Vec<A>(wb)),
              count);
      });
      static_cast<A*>(lse)[row.in(p.lse)] = row.lse;
    });
  });
}

void merge_parts_backward(const MergeParams& p, const void* a, const void* lse_a, const void* b, const void* lse_b,
                          const void* grad, const void* grad_lse, void* grad_a, void* grad_lse_a, void* grad_b,
                          void* grad_lse_b) {
  with_types(p, [&]<typename T, typename U, typename A>(T, U, A) {
    for_rows<A>(p, lse_a, lse_b, [&](const MergedRow<A>& row) {
      const T *of_a = static_cast<const T*>(a) + row.in(p.a), *upstream = static_cast<const T*>(grad) + row.in(p.grad);
      const U* of_b = static_cast<const U*>(b) + row.in(p.b);
      T* to_a = static_cast<T*>(grad_a) + row.index * p.width;
      U* to_b = static_cast<U*>(grad_b) + row.index * p.width;
      const A wa = row.weight_a, wb = row.weight_b;
      Vec<A> dot(0);
      for_lanes<A>(p.width, [&](i64 d, auto count) BT_INLINE {
        const Vec<A> g = load(upstream + d, count);
        dot = math::fma(g, load_part(of_a + d, wa, count) - load_part(of_b + d, wb, count), dot);
        store(to_a + d, g * Vec<A>(wa), count);
        store(to_b + d, g * Vec<A>(wb), count);
      });
      const A g = static_cast<const A*>(grad_lse)[row.in(p.grad_lse)], lead = sum_lanes(dot);
      static_cast<A*>(grad_lse_a)[row.in(p.lse)] = wa == 0 ? 0 : wa * (g + wb * lead);
      static_cast<A*>(grad_lse_b)[row.in(p.lse)] = wb == 0 ? 0 : wb * (g - wa * lead);
    });
  });
}

}  // namespace bt::cpu::BT_ISA
