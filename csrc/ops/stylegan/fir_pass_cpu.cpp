// Memory-bound: no AVX-512 build.
#include "cpu/weighted_sum.h"
#include "cpu/write_buffer.h"
#include "ops/stylegan/fir.h"

namespace bt::cpu::BT_ISA {

void fir_pass(const FirPassParams& p, const void* from, const void* weights, void* to) {
  const i64 inner = p.to.inner, maximum = ceil_div(p.f.y.taps, p.f.y.up) * ceil_div(p.f.x.taps, p.f.x.up);
  with_storage_type(p.from.dtype, [&]<typename T>(T) {
    using A = Acc<T>;
    const T* image = static_cast<const T*>(from);
    parallel_for(p.to.planes * p.to.height, p.to.width * inner * 4, [&](i64 begin, i64 end) {
      // The taps of a pixel move by `down` columns when it moves by `up`. Away from the sides, nothing else changes.
      WeightedSum<T> blend(maximum, image + pixel_offset(p.from, p.from.planes, 0, 0));
      WriteBuffer<A> out(to, p.to.dtype, p.to.width * inner);
      const Scratch<A> staging(inner + kLanes<A>);
      for (i64 row = begin; row < end; ++row) {
        const i64 plane = row / p.to.height;
        const Phase top = phase_of(p.f.y, row % p.to.height);
        A* line = out.reserve(row * p.to.width * inner, p.to.width * inner, false);
        for (i64 phase = 0; phase < min(p.f.x.up, p.to.width); ++phase) {
          Phase left = phase_of(p.f.x, phase);
          const i64 span = signed_ceil_div(p.f.x.taps - left.tap, p.f.x.up);
          bool whole = false;
          for (i64 column = phase; column < p.to.width; column += p.f.x.up, left.input += p.f.x.down) {
            const Interval inside = clipped(-left.input, p.from.width - left.input, span);
            if (!whole || inside.first > 0 || inside.end < span) {
              blend.clear();
              for (Phase y = top; y.tap < p.f.y.taps; y.tap += p.f.y.up, ++y.input) {
                for (i64 i = inside.first; i < inside.end && u64(y.input) < u64(p.from.height); ++i) {
                  const A weight = fir_weight(p.f, p.weighted, static_cast<const A*>(weights),
                                              y.tap * p.f.x.taps + left.tap + i * p.f.x.up);
                  blend.add((y.input * p.from.width + i) * inner, weight * value_of<A>(p.f.gain));
                }
              }
              whole = inside.first == 0 && inside.end == span;
            }
            const bool overruns = inner % kLanes<A>;
            blend.run(image + pixel_offset(p.from, plane, 0, left.input), inner,
                      overruns ? staging.get() : line + column * inner);
            if (overruns) std::memcpy(line + column * inner, staging, inner * sizeof(A));
          }
        }
      }
    });
  });
}

}  // namespace bt::cpu::BT_ISA
