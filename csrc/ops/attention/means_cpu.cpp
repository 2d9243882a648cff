// Memory-bound: no AVX-512 build.
#include "ops/attention/means.h"

#include "cpu/block.h"
#include "cpu/lanes.h"
#include "cpu/threads.h"
#include "ops/attention/number_cpu.h"

namespace bt::cpu::BT_ISA {

void row_means(const RowMeansParams& p, const void* grad, const void* grad_lse, const void* out, const void* remainder,
               void* means) {
  with_storage_type(p.out.dtype, [&]<typename T>(T) {
    using A = Acc<T>;
    parallel_for(p.rows / p.heads, p.heads * p.width, [&](i64 begin, i64 end) {
      for (i64 token = begin; token < end; ++token) {
        const i64 b = token / p.length, l = token % p.length;
        for (i64 head = 0; head < p.heads; ++head) {
          const T* g = static_cast<const T*>(grad) + offset(p.grad, b, l, head);
          const i64 at = offset(p.out, b, l, head);
          Vec<A> dot(0);
          for_lanes<A>(p.width, [&](i64 d, auto count) BT_INLINE {
            Vec<A> result = load(static_cast<const T*>(out) + at + d, count);
            if (p.remainder) result = result + load(static_cast<const T*>(remainder) + at + d, count);
            dot = math::fma(load(g + d, count), result, dot);
          });
          A mean = sum_lanes(dot);
          if (p.grad_lse.dtype != kAbsent) mean -= static_cast<const A*>(grad_lse)[offset(p.grad_lse, b, l, head)];
          static_cast<A*>(means)[token * p.heads + head] = mean;
        }
      }
    });
  });
}

void sink_gradient(const SinkGradientParams& p, const void* sinks, const void* statistics, const void* means,
                   void* grad_sinks) {
  with_arithmetic_type(p.sinks.dtype, [&]<typename A>(A) {
    parallel_for(p.heads, 16 * p.tokens, [&](i64 begin, i64 end) {
      for (i64 head = begin; head < end; ++head) {
        const double sink = read_number<A>(sinks, p.sinks.dtype, head * p.sinks.step);
        double sum = 0;
        for (i64 row = head; row < p.tokens * p.heads; row += p.heads) {
          const A* pair = static_cast<const A*>(statistics) + 2 * row;
          // A row outside all sequences has no weights, and its mean may be NaN.
          if (pair[1] != 0) sum -= __builtin_exp(sink - pair[0]) * pair[1] * static_cast<const A*>(means)[row];
        }
        const A gradient[kLanes<A>] = {A(sum)};
        write_row(gradient, 1, advance(grad_sinks, p.sinks.dtype, head), p.sinks.dtype);
      }
    });
  });
}

}  // namespace bt::cpu::BT_ISA
