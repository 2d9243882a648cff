#include "ops/diffusion/timestep.h"

#include "cpu/convert.h"
#include "cpu/lanes.h"
#include "cpu/threads.h"

namespace bt::cpu::BT_ISA {
namespace {

constexpr double kTurn = 6.283185307179586, kRounder = 0x1.8p52;

// The frequencies are in turns (of 2 pi) for each unit of time.
template <typename A>
void reduce_angles(double time, const double* __restrict frequencies, i64 count, A* __restrict angles) {
  for (i64 i = 0; i < count; ++i) {
    const double turns = time * frequencies[i];
    angles[i] = A((turns - (turns + kRounder - kRounder)) * kTurn);
  }
}

}  // namespace

void embed_timesteps(const TimestepParams& p, const void* steps, void* embedding) {
  const i64 count = p.dim / 2;
  const Scratch<double> frequencies(count + kLanes<double>), times(p.rows + kLanes<double>);
  for (i64 i = 0; i < count; ++i) frequencies[i] = ::exp(double(i) * value_of<double>(p.log_ratio)) / kTurn;
  gather<double>({steps, p.steps, 0, 1}, 1, p.rows, times);
  with_arithmetic_type(p.embedding, [&]<typename A>(A) {
    parallel_for(p.rows, p.dim * 4, [&](i64 begin, i64 end) {
      const Scratch<A> room(count);
      A* const angles = room;
      for (i64 row = begin; row < end; ++row) {
        reduce_angles(times[row], frequencies, count, angles);
        A* const to = static_cast<A*>(embedding) + row * p.dim;
        for_lanes<A>(count, [=, sines = to + p.sines, cosines = to + p.cosines](i64 i, auto lanes) BT_INLINE {
          const Vec<A> angle = load(angles + i, lanes);
          store(sines + i, math::sin(angle), lanes);
          store(cosines + i, math::cos(angle), lanes);
        });
      }
    });
  });
}

}  // namespace bt::cpu::BT_ISA
