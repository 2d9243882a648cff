#include "cpu/block.h"
#include "cpu/pointwise.h"
#include "cpu/threads.h"

namespace bt::cpu::BT_ISA {
namespace {

// Mixed dtypes or strides: gather pieces that fit in L1, and run the dense loop of the arithmetic type.
template <typename A>
void run_staged(const DenseLoops& loops, const PointwiseParams& p, const void* const* in, void* const* out, i64 n) {
  constexpr i64 kPiece = 512;
  constexpr DType kArithmetic = DTypeOf<A>::value;
  alignas(64) A in_spare[kPointwiseInputs][kPiece], out_spare[kPointwiseOutputs][kPiece];
  for (i64 i = 0; i < n; i += kPiece) {
    const i64 count = lesser(kPiece, n - i);
    const void* from[kPointwiseInputs];
    void* to[kPointwiseOutputs];
    for (int k = 0; k < loops.inputs; ++k) {
      const PointwiseOperand& t = p.in[k];
      from[k] = read_row(advance(in[k], t.dtype, i * t.stride[0]), t.dtype, t.stride[0], count, in_spare[k]);
    }
    for (int k = 0; k < loops.outputs; ++k) {
      const PointwiseOperand& t = p.out[k];
      to[k] = t.dtype == kArithmetic && t.stride[0] == 1 ? advance(out[k], t.dtype, i) : out_spare[k];
    }
    loops.by_dtype[kArithmetic](p, from, to, count);
    for (int k = 0; k < loops.outputs; ++k) {
      const PointwiseOperand& t = p.out[k];
      if (to[k] == out_spare[k]) {
        write_row(out_spare[k], count, advance(out[k], t.dtype, i * t.stride[0]), t.dtype, t.stride[0]);
      }
    }
  }
}

}  // namespace

void run_pointwise(const DenseLoops& loops, const PointwiseParams& p, const void* const* in, void* const* out) {
  const DType dtype = p.out[0].dtype;
  bool dense = true;
  for (int k = 0; k < loops.inputs; ++k) dense &= p.in[k].dtype == dtype && p.in[k].stride[0] == 1;
  for (int k = 0; k < loops.outputs; ++k) dense &= p.out[k].dtype == dtype && p.out[k].stride[0] == 1;

  parallel_for(p.rows * p.size[0], 1, [&](i64 begin, i64 end) {
    i64 index[kPointwiseDims];
    for (i64 d = 0, rest = begin; d < p.dims; rest /= p.size[d++]) index[d] = rest % p.size[d];
    const auto position = [&](const PointwiseOperand& t) {
      i64 at = t.first;
      for (int d = 0; d < p.dims; ++d) at += index[d] * t.stride[d];
      return at;
    };
    while (begin < end) {
      const i64 n = lesser(p.size[0] - index[0], end - begin);
      const void* from[kPointwiseInputs];
      void* to[kPointwiseOutputs];
      for (int k = 0; k < loops.inputs; ++k) from[k] = advance(in[k], p.in[k].dtype, position(p.in[k]));
      for (int k = 0; k < loops.outputs; ++k) to[k] = advance(out[k], p.out[k].dtype, position(p.out[k]));
      if (dense) {
        loops.by_dtype[dtype](p, from, to, n);
      } else {
        with_arithmetic_type(dtype, [&]<typename A>(A) { run_staged<A>(loops, p, from, to, n); });
      }
      begin += n;
      index[0] = 0;
      for (int d = 1; d < p.dims && ++index[d] == p.size[d]; ++d) index[d] = 0;
    }
  });
}

}  // namespace bt::cpu::BT_ISA
