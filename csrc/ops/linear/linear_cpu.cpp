#include "ops/linear/linear.h"

#include "cpu/gemm.h"

namespace bt::cpu::BT_ISA {
namespace {

// Bias, activation and rounding, for a stretch of one row.
template <typename A>
struct Epilogue {
  const LinearParams& p;
  const A* bias;
  void* y;
  void* pre;

  void operator()(i64 row, i64 column, i64 n, A* sums) const {
    if (const A* shift = bias ? bias + column : nullptr) {
      for_lanes<A>(n, [=](i64 i, auto count)
                          BT_INLINE { store(sums + i, load(sums + i, count) + load(shift + i, count), count); });
    }
    if (pre) write_row(sums, n, advance(pre, p.pre.dtype, offset(p.pre, row) + column), p.pre.dtype);
    if (const Activation kind = p.activation; kind != kIdentity) {
      for_lanes<A>(
          n, [=](i64 i, auto count) BT_INLINE { store(sums + i, math::activate(kind, load(sums + i, count)), count); });
    }
    write_row(sums, n, advance(y, p.y.dtype, offset(p.y, row) + column), p.y.dtype);
  }
};

}  // namespace

void linear(const LinearParams& p, const void* x, const void* weight, const void* bias, void* y, void* pre) {
  with_arithmetic_type(p.x.dtype, [&]<typename A>(A) {
    const Scratch<A> staging(bias ? round_up(p.outputs, kLanes<A>) : 0);
    const Epilogue<A> finish = {p, bias ? read_row<A>(bias, p.bias.dtype, p.bias.step, p.outputs, staging) : nullptr, y,
                                pre};
    gemm<A>(p.rows, p.outputs, p.depth, matrix(x, p.x), matrix(weight, p.weight), finish);
  });
}

void matmul(const MatmulParams& p, const void* a, const void* b, void* y) {
  with_arithmetic_type(p.y.dtype, [&]<typename A>(A) {
    const auto product = [&](i64 index) {
      const i64 i = index / p.inner, j = index % p.inner;
      const Block left = {advance(a, p.a.dtype, offset(p.a, i, j)), p.a.dtype, p.a.stride[2], p.a.step};
      const Block right = {advance(b, p.b.dtype, offset(p.b, i, j)), p.b.dtype, p.b.step, p.b.stride[2]};
      const auto finish = [&](i64 row, i64 column, i64 count, A* sums) {
        write_row(sums, count, advance(y, p.y.dtype, offset(p.y, i, j) + row * p.columns + column), p.y.dtype);
      };
      // One column is the transpose of one row, which streams the matrix instead of packing it.
      if (p.columns == 1) {
        gemm<A>(1, p.rows, p.depth, right, left, finish);
      } else {
        gemm<A>(p.rows, p.columns, p.depth, left, right, finish);
      }
    };
    // Threads take whole products while there is one for each, and then share those that are left.
    const i64 count = p.outer * p.inner, whole = count - count % thread_count();
    parallel_tasks(whole, p.rows * p.columns * p.depth / 16, product);
    for (i64 index = whole; index < count; ++index) product(index);
  });
}

}  // namespace bt::cpu::BT_ISA
