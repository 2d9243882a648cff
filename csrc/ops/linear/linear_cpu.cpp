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

// Bound by reading the weight: each thread streams its share once, straight into registers.
template <typename A>
void few_rows(const LinearParams& p, Block x, Block weight, const Epilogue<A>& finish) {
  constexpr i64 kGroup = 16, kStretch = 1024, kPrefetchBytes = 768;
  const Product product = x.step == 1 ? product_for(x, weight, p.depth) : Product::plain;
  const i64 depth = product == Product::plain ? p.depth : p.depth / 2, pitch = round_up(depth, kLanes<A>);
  if (product == Product::bf16_pairs) {
    x = as_pairs(x);
    weight = as_pairs(weight);
  }
  parallel_for(ceil_div(p.outputs, kGroup), kGroup * p.depth / 2, [&](i64 begin, i64 end) {
    const Scratch<A> rows(p.rows * pitch), sums(p.rows * kStretch);
    read_block<A>(x, p.rows, depth, rows, pitch);
    const i64 last = lesser(end * kGroup, p.outputs);
    for (i64 column = begin * kGroup; column < last; column += kStretch) {
      const i64 n = lesser(kStretch, last - column);
      dots<A>({p.rows, n, depth, rows, pitch, weight.at(column, 0), sums, kStretch, kPrefetchBytes, product});
      for (i64 row = 0; row < p.rows; ++row) finish(row, column, n, sums + row * kStretch);
    }
  });
}

}  // namespace

void linear(const LinearParams& p, const void* x, const void* weight, const void* bias, void* y, void* pre) {
  with_arithmetic_type(p.x.dtype, [&]<typename A>(A) {
    const Scratch<A> spare(bias ? round_up(p.outputs, kLanes<A>) : 0);
    const Epilogue<A> finish = {p, bias ? read_row<A>(bias, p.bias.dtype, p.bias.step, p.outputs, spare) : nullptr, y,
                                pre};
    if (p.rows <= 2 * kDotRows && p.weight.step == 1) {
      few_rows(p, matrix(x, p.x), matrix(weight, p.weight), finish);
    } else {
      gemm<A>(p.rows, p.outputs, p.depth, matrix(x, p.x), matrix(weight, p.weight), finish);
    }
  });
}

}  // namespace bt::cpu::BT_ISA
