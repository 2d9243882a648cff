// What a functor gives the CPU pointwise engine: a loop over a tile, for each dtype that it reads and writes by
// itself. No torch header is read here, so that a user's op compiles in a moment.
#pragma once
#include "common/pointwise.h"
#include "cpu/kernel.h"

namespace bt {
namespace cpu {

// Every operand has the loop's dtype and consecutive columns, but for the uniform inputs: those have one value a
// row, of the arithmetic type. A functor's only input is never uniform.
struct Tile {
  i64 rows, columns;
  const void* in[kPointwiseInputs];
  void* out[kPointwiseOutputs];
  i64 in_pitch[kPointwiseInputs], out_pitch[kPointwiseOutputs];
  bool uniform[kPointwiseInputs];
};

using PointwiseLoop = void(const PointwiseParams&, const Tile&);

struct PointwiseLoops {
  int inputs, outputs;
  PointwiseLoop* by_dtype[kI64 + 1];
  bool only_moves = false;  // its output is its input, so converting and transposing need no loop between them
};

template <typename Functor>
inline constexpr bool kOnlyMoves = requires { Functor::kMoves; };

}  // namespace cpu

// Threads, strides, broadcasting and mixed dtypes, around those loops.
BT_CPU_KERNEL(pointwise_tiles, const PointwiseParams& p, const PointwiseLoops& loops, const void* const* in,
              void* const* out)

#if defined(BT_ISA)
namespace cpu::BT_ISA {

// For a functor on single values. The compiler vectorises it if it can, and it sees no element but the tile's.
template <typename Functor, typename A>
BT_FLATTEN void scalar_loop(const PointwiseParams& p, const Tile& tile) {
  static_assert(Arity<Functor>::kInputs <= 2 && Arity<Functor>::kOutputs == 1);
  constexpr int kLast = Arity<Functor>::kInputs - 1;
  const Arguments<A> args = arguments_of<A, A>(p);
  for (i64 row = 0, columns = tile.columns; row < tile.rows; ++row) {
    const A* a = static_cast<const A*>(tile.in[0]) + row * tile.in_pitch[0];
    const A* b = static_cast<const A*>(tile.in[kLast]) + row * tile.in_pitch[kLast];
    A* to = static_cast<A*>(tile.out[0]) + row * tile.out_pitch[0];
    const auto run = [&]<bool kUniformA, bool kUniformB>() {
      const A first_a = *a, first_b = *b;
      for (i64 i = 0; i < columns; ++i) {
        const A x[] = {kUniformA ? first_a : a[i], kUniformB ? first_b : b[i]};
        apply_functor<Functor>(x, to + i, args);
      }
    };
    if (kLast == 0 || !(tile.uniform[0] || tile.uniform[1])) {
      run.template operator()<false, false>();
    } else if (tile.uniform[0] && tile.uniform[1]) {
      run.template operator()<true, true>();
    } else if (tile.uniform[0]) {
      run.template operator()<true, false>();
    } else {
      run.template operator()<false, true>();
    }
  }
}

}  // namespace cpu::BT_ISA
#endif
}  // namespace bt
