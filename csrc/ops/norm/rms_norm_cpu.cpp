#include "ops/norm/rms_norm.h"

#include "cpu/block.h"
#include "cpu/lanes.h"
#include "cpu/rms_row.h"
#include "cpu/rows.h"
#include "cpu/threads.h"

namespace bt::cpu::BT_ISA {
namespace {

template <typename T, typename A = Acc<T>>
void forward(const RmsNormParams& p, const T* xs, const void* residuals, const void* weight, T* ys, T* sums, A* rstds) {
  const i64 width = p.width, padded = round_up(width, kLanes<A>);
  parallel_for(p.rows, width, [&](i64 begin, i64 end) {
    const Scratch<A> scratch(2 * padded);
    const A* gain = gains(weight, p.weight, value_of<A>(p.weight_offset), width, scratch.get());
    A* exact = scratch + padded;  // the sum, unrounded

    const auto finish = [&](i64 row, const auto* values, A squares) BT_INLINE {
      const A rstd = 1 / std::sqrt(squares / A(p.divisor) + value_of<A>(p.eps));
      if (p.keep_rstd) rstds[row] = rstd;
      T* y = ys + offset(p.y, row);
      for_lanes<A>(width, [=](i64 i, auto count) BT_INLINE {
        store(y + i, load(values + i, count) * Vec<A>(rstd) * load(gain + i, count), count);
      });
    };

    for (i64 row = begin; row < end; ++row) {
      const T* x = xs + offset(p.x, row);
      if (p.residual.dtype == kAbsent) {
        finish(row, x, reduce_row<Sum, A>(width, [=](i64 i, auto count) BT_INLINE {
                 const Vec<A> v = load(x + i, count);
                 return v * v;
               }));
        continue;
      }
      T* sum = sums + offset(p.sum, row);
      const auto add = [&](const auto* residual) BT_INLINE {
        return reduce_row<Sum, A>(width, [=](i64 i, auto count) BT_INLINE {
          const Vec<A> v = load(x + i, count) + load(residual + i, count);
          store(sum + i, v, count);
          if constexpr (!std::is_same_v<T, A>) store(exact + i, v);
          return v * v;
        });
      };
      const void* residual = advance(residuals, p.residual.dtype, offset(p.residual, row));
      const A squares = p.residual.dtype == p.x.dtype ? add(static_cast<const T*>(residual))
                                                      : add(read_row(residual, p.residual.dtype, 1, width, exact));
      finish(row, std::is_same_v<T, A> ? reinterpret_cast<const A*>(sum) : exact, squares);
    }
  });
}

template <typename T, typename A = Acc<T>>
void backward(const RmsNormBackwardParams& p, const T* grads, const T* grad_sums, const T* xs, const void* weight,
              const A* rstds, T* grad_xs, A* partials) {
  const i64 width = p.width, chunk_rows = ceil_div(p.rows, p.chunks);
  parallel_for(p.chunks, chunk_rows * width, [&](i64 begin, i64 end) {
    const Scratch<A> scratch(round_up(width, kLanes<A>));
    const A* gain = gains(weight, p.weight, value_of<A>(p.weight_offset), width, scratch.get());
    for (i64 chunk = begin; chunk < end; ++chunk) {
      A* partial = partials ? partials + offset(p.partials, chunk) : nullptr;
      if (partial) fill<A>(partial, width, 0);
      for (i64 row = chunk * chunk_rows; row < min(p.rows, (chunk + 1) * chunk_rows); ++row) {
        const T* grad = grads + offset(p.grad, row);
        const T* grad_sum = grad_sums ? grad_sums + offset(p.grad_sum, row) : nullptr;
        const T* x = xs + offset(p.x, row);
        T* grad_x = grad_xs + offset(p.grad_x, row);
        const Vec<A> rstd(rstds[row]);
        const A dot = reduce_row<Sum, A>(width, [=](i64 i, auto count) BT_INLINE {
          const Vec<A> product = load(grad + i, count) * (load(x + i, count) * rstd);
          if (partial) store(partial + i, load(partial + i, count) + product, count);
          return product * load(gain + i, count);
        });
        const Vec<A> projection = rstd * Vec<A>(dot / A(p.divisor));
        for_lanes<A>(width, [=](i64 i, auto count) BT_INLINE {
          const Vec<A> v = rstd * (load(grad + i, count) * load(gain + i, count) - load(x + i, count) * projection);
          store(grad_x + i, grad_sum ? v + load(grad_sum + i, count) : v, count);
        });
      }
    }
  });
}

}  // namespace

void rms_norm(const RmsNormParams& p, const void* x, const void* residual, const void* weight, void* y, void* sum,
              void* rstd) {
  with_storage_type(p.x.dtype, [&]<typename T>(T) {
    forward(p, static_cast<const T*>(x), residual, weight, static_cast<T*>(y), static_cast<T*>(sum),
            static_cast<Acc<T>*>(rstd));
  });
}

void rms_norm_backward(const RmsNormBackwardParams& p, const void* grad, const void* grad_sum, const void* x,
                       const void* weight, const void* rstd, void* grad_x, void* partials) {
  with_storage_type(p.x.dtype, [&]<typename T>(T) {
    backward(p, static_cast<const T*>(grad), static_cast<const T*>(grad_sum), static_cast<const T*>(x), weight,
             static_cast<const Acc<T>*>(rstd), static_cast<T*>(grad_x), static_cast<Acc<T>*>(partials));
  });
}

}  // namespace bt::cpu::BT_ISA
