#include "common/convert.h"
#include "cpu/block.h"
#include "cpu/lanes.h"
#include "cpu/threads.h"
#include "ops/audio/complex_functors.h"

namespace bt::cpu::BT_ISA {
namespace {

constexpr i64 kPiece = 512;

// AVX2 deinterleaves within each half of a register, which leaves the lanes in the order 0 1 4 5 2 3 6 7. Real operands
// are put in that order too, by a shuffle that is its own inverse.
template <typename A>
BT_FN Vec<A> reorder(Vec<A> v) {
#if defined(CPU_CAPABILITY_AVX2)
  if constexpr (std::is_same_v<A, float>) return _mm256_castpd_ps(_mm256_permute4x64_pd(_mm256_castps_pd(v), 0xd8));
#endif
  return v;
}

template <typename A>
BT_FN Complex<Vec<A>> load_complex(const A* from) {
  const Vec<A> low = load(from), high = load(from + kLanes<A>);
#if defined(CPU_CAPABILITY_AVX2)
  if constexpr (std::is_same_v<A, float>)
    return {_mm256_shuffle_ps(low, high, 0x88), _mm256_shuffle_ps(low, high, 0xdd)};
#endif
  const auto parts = unzip(low, high);
  return {parts.first, parts.second};
}

template <typename A>
BT_FN void store_complex(A* to, Complex<Vec<A>> z) {
#if defined(CPU_CAPABILITY_AVX2)
  if constexpr (std::is_same_v<A, float>) {
    store(to, _mm256_unpacklo_ps(z.re, z.im));
    return store(to + kLanes<A>, _mm256_unpackhi_ps(z.re, z.im));
  }
#endif
  const auto zipped = zip(z.re, z.im);
  store(to, zipped.first);
  store(to + kLanes<A>, zipped.second);
}

// Of dense operands that hold at least a vector; the last one overlaps its neighbour. An input with a step of 0 is one
// vector.
template <typename Functor, typename A>
void dense_loop(const A* const* inputs, const i64* steps, A* const* outputs, i64 count) {
  const i64 step[] = {steps[0], steps[1], steps[2]}, last = max<i64>(count - kLanes<A>, 0);
  const A* const in[] = {inputs[0], inputs[1], inputs[2]};
  A* const out[] = {outputs[0], outputs[1]};
  // The second vector overlaps the first, by as much as aligns the stores.
  const i64 skew = reinterpret_cast<uintptr_t>(out[0]) % sizeof(Vec<A>) / (sizeof(A) << Functor::kComplexOutput);
  for (i64 next = 0, stride = kLanes<A> - skew; next < count; next += stride, stride = kLanes<A>) {
    const i64 i = min(next, last);
    Complex<Vec<A>> x[Arity<Functor>::kInputs], y[Arity<Functor>::kOutputs];
    BT_UNROLLED
    for (int k = 0; k < Arity<Functor>::kInputs; ++k) {
      if (Functor::kComplexInputBits >> k & 1) {
        x[k] = load_complex(in[k] + step[k] * i);
        __builtin_prefetch(in[k] + step[k] * i + 1024 / sizeof(A));
      } else {
        x[k].re = reorder(load(in[k] + step[k] * i));
      }
    }
    apply_complex<Functor>(x, y);
    BT_UNROLLED
    for (int k = 0; k < Arity<Functor>::kOutputs; ++k) {
      if (Functor::kComplexOutput) {
        store_complex(out[k] + 2 * i, y[k]);
      } else {
        store(out[k] + i, reorder(y[k].re));
      }
    }
  }
}

template <typename A>
struct Plan {
  void (*loop)(const A* const*, const i64*, A* const*, i64);
  int inputs, complex_bits, outputs, out_parts;

  int parts(int input) const { return 1 + (complex_bits >> input & 1); }
};

BT_FN bool is_dense(const ComplexInput& t, int parts) { return t.stride[0] == parts && (parts == 1 || t.part == 1); }

// `count` elements of `parts` values each, as dense values of type A, and zeros up to one vector.
template <typename A>
const A* dense(const ComplexInput& t, const void* data, int parts, i64 count, A* __restrict staging) {
  if (is_dense(t, parts)) {
    if (t.dtype == DTypeOf<A>::value && count >= kLanes<A>) return static_cast<const A*>(data);
    read_block(Block{data, t.dtype, 0, 1}, 1, count * parts, staging, 0);
  } else {
    with_storage_type<A>(t.dtype, [&]<typename T>(T) {
      const i64 step = t.stride[0], part = t.part;
      const auto at = [=](i64 index) BT_INLINE { return from_storage(A(), static_cast<const T*>(data)[index]); };
      if (parts == 1) {
        for (i64 i = 0; i < count; ++i) staging[i] = at(i * step);
      } else {
        for (i64 i = 0; i < count; ++i) {
          staging[2 * i] = at(i * step);
          staging[2 * i + 1] = at(i * step + part);
        }
      }
    });
  }
  for (i64 i = count * parts; i < kLanes<A> * parts; ++i) staging[i] = 0;
  return staging;
}

template <typename A>
void walk(const ComplexParams& p, const Plan<A>& plan, const void* const* in, void* const* out, i64 begin, i64 end) {
  // A row is cut into pieces only if something passes through a buffer.
  bool buffered = p.out != DTypeOf<A>::value;
  i64 steps[kComplexInputs] = {};
  for (int k = 0; k < plan.inputs; ++k) {
    steps[k] = p.in[k].stride[0] == 0 ? 0 : plan.parts(k);
    buffered |= steps[k] > 0 && !(is_dense(p.in[k], plan.parts(k)) && p.in[k].dtype == DTypeOf<A>::value);
  }
  alignas(64) A staging[kComplexInputs + kComplexOutputs][2 * kPiece];
  i64 index[kComplexDims];
  for (i64 d = 0, rest = begin; d < kComplexDims; rest /= p.size[d++]) index[d] = rest % p.size[d];
  while (begin < end) {
    const i64 count = min(p.size[0] - index[0], buffered ? min(kPiece, end - begin) : end - begin);
    const bool direct = p.out == DTypeOf<A>::value && count >= kLanes<A>;
    const A* from[kComplexInputs] = {};
    A* to[kComplexOutputs] = {};
    for (int k = 0; k < plan.inputs; ++k) {
      i64 at = 0;
      for (int d = 0; d < kComplexDims; ++d) at += index[d] * p.in[k].stride[d];
      from[k] =
          dense(p.in[k], advance(in[k], p.in[k].dtype, at), plan.parts(k), steps[k] ? count : kLanes<A>, staging[k]);
    }
    for (int k = 0; k < plan.outputs; ++k)
      to[k] = direct ? static_cast<A*>(out[k]) + begin * plan.out_parts : staging[kComplexInputs + k];
    plan.loop(from, steps, to, count);
    for (int k = 0; k < plan.outputs && !direct; ++k)
      write_row(to[k], count * plan.out_parts, advance(out[k], p.out, begin * plan.out_parts), p.out);
    begin += count;
    index[0] += count;
    for (int d = 0; d + 1 < kComplexDims && index[d] == p.size[d]; ++d) {
      index[d] = 0;
      ++index[d + 1];
    }
  }
}

}  // namespace

void map_complex(const ComplexParams& p, const void* in0, const void* in1, const void* in2, void* out0, void* out1) {
  // A thread's share is a multiple of this many elements, so that no two write to one cache line.
  constexpr i64 kUnit = 64;
  const void* const in[] = {in0, in1, in2};
  void* const out[] = {out0, out1};
  const i64 count = p.rows * p.size[0];
  with_arithmetic_type(p.out, [&]<typename A>(A) {
    Plan<A> plan = {};
    with_complex_functor(p.op, [&]<typename F>(F) {
      plan = {dense_loop<F, A>, Arity<F>::kInputs, F::kComplexInputBits, Arity<F>::kOutputs, 1 + F::kComplexOutput};
    });
    parallel_for(ceil_div(count, kUnit), 2 * kUnit,
                 [&](i64 first, i64 last) { walk(p, plan, in, out, first * kUnit, min(last * kUnit, count)); });
  });
}

}  // namespace bt::cpu::BT_ISA
