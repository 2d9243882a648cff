// Memory-bound: no AVX-512 build.
#include "ops/diffusion/timestep.h"

#include "cpu/convert.h"
#include "cpu/threads.h"
#include "cpu/vec_math.h"

namespace bt::cpu::BT_ISA {

void embed_timesteps(const TimestepParams& p, const void* steps, void* embedding) {
  constexpr double kTurn = 6.283185307179586, kRounder = 0x1.8p52;
  const i64 count = p.dim / 2;
  const Scratch<double> speeds(count + kLanes<double>), times(p.rows + kLanes<double>);
  for (i64 i = 0; i < count; ++i) speeds[i] = ::exp(double(i) * value_of<double>(p.log_ratio)) / kTurn;
  gather<double>({steps, p.steps, 0, 1}, 1, p.rows, times);
  with_arithmetic_type(p.embedding, [&]<typename A>(A) {
    parallel_for(p.rows, p.dim * 4, [&](i64 begin, i64 end) {
      const Scratch<A> angles(count);
      for (i64 row = begin; row < end; ++row) {
        for (i64 i = 0; i < count; ++i) {
          const double turns = times[row] * speeds[i];
          angles[i] = A((turns - (turns + kRounder - kRounder)) * kTurn);
        }
        A* to = static_cast<A*>(embedding) + row * p.dim;
        for_lanes<A>(count, [&](i64 i, auto lanes) BT_INLINE {
          const Vec<A> angle = load(angles + i, lanes);
          store(to + p.sines + i, math::sin(angle), lanes);
          store(to + p.cosines + i, math::cos(angle), lanes);
        });
      }
    });
  });
}

}  // namespace bt::cpu::BT_ISA
