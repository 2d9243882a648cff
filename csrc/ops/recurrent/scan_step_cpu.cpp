// One token from a given state, which is bound by reading and writing that. Lanes run along a channel's state, as it is
// stored.
#include "common/vec_math.h"
#include "cpu/block.h"
#include "cpu/lanes.h"
#include "cpu/threads.h"
#include "ops/recurrent/scan.h"

namespace bt::cpu::BT_ISA {
namespace {

constexpr i64 kChannels = 64;  // of one task

// Returns the sum of c h. Inlined among the calls that convert rows, it would keep that sum in memory.
template <typename A, bool kDecaysPerState>
__attribute__((noinline)) A step_channel(i64 size, A dt, A u, A head_decay, const A* rates, const A* b, const A* c,
                                         const A* from, A* to) {
  using V = Vec<A>;
  V sum(0);
  for_lanes<A>(size, [&](i64 n, auto lanes) BT_INLINE {
    const V decay = kDecaysPerState ? math::exp(V(dt) * load(rates + n, lanes)) : V(head_decay);
    const V h = math::fma(decay, load(from + n, lanes), load(b + n) * V(u));
    store(to + n, h, lanes);
    // A last, short vector is read back, as the lanes past its end must be zeros even if u is infinite.
    sum = math::fma(load(c + n), std::is_same_v<decltype(lanes), Full> ? h : load(to + n, lanes), sum);
  });
  return sum_lanes(sum);
}

template <typename A, bool kDecaysPerState>
void step_channels(const ScanParams& p, ScanInputs in, const ScanStrip& s, void* y, void* final_state) {
  const i64 count = min(kChannels, p.channels - s.channel), size = p.size, pitch = round_up(size, kLanes<A>);
  const Scratch<A> scratch(4 * kChannels + 4 * pitch);
  A *x = scratch, *dt = x + kChannels, *skip = dt + kChannels, *out = skip + kChannels;
  A *b = out + kChannels, *c = b + pitch, *staged_state = c + pitch, *staged_rates = staged_state + pitch;

  const auto read = [](const void* data, const Operand& t, i64 at, i64 n, A* to) {
    read_block<A>({advance(data, t.dtype, at), t.dtype, 0, t.step}, 1, n, to, 0);
  };
  const auto first_of = [&](const Operand& t) { return offset(t, s.batch, 0, s.head) + s.channel * t.step; };
  read(in.x, p.x, first_of(p.x), count, x);
  read(in.dt, p.dt, first_of(p.dt), kDecaysPerState ? count : 1, dt);
  if (in.skip) read(in.skip, p.skip, offset(p.skip, s.head) + s.channel * p.skip.step, count, skip);
  read(in.b, p.b, offset(p.b, s.batch, 0, s.group), size, b);
  read(in.c, p.c, offset(p.c, s.batch, 0, s.group), size, c);
  A head_decay = 0;
  if (!kDecaysPerState) {
    read(in.rates, p.rates, offset(p.rates, s.head), 1, out);
    head_decay = std::exp(dt[0] * out[0]);
  }

  const bool is_stored_directly = p.state.dtype == DTypeOf<A>::value && p.state.step == 1;
  for (i64 i = 0; i < count; ++i) {
    const i64 channel = s.channel + i;
    const auto row_of = [&](const void* data, const Operand& t, i64 at, A* staging)
                            BT_INLINE { return read_row(advance(data, t.dtype, at), t.dtype, t.step, size, staging); };
    const A* from = row_of(in.initial, p.initial, offset(p.initial, s.sequence, s.head, channel), staged_state);
    const A* rates =
        kDecaysPerState ? row_of(in.rates, p.rates, offset(p.rates, s.head, channel), staged_rates) : nullptr;
    void* stored = advance(final_state, p.state.dtype, offset(p.state, s.sequence, s.head, channel));
    A* to = is_stored_directly ? static_cast<A*>(stored) : staged_state;

    const A step = dt[kDecaysPerState ? i : 0];
    const A sum = step_channel<A, kDecaysPerState>(size, step, step * x[i], head_decay, rates, b, c, from, to);
    if (!is_stored_directly) write_row(to, size, stored, p.state.dtype, p.state.step);
    out[i] = sum * value_of<A>(p.scale) + (in.skip ? skip[i] * x[i] : 0);
  }
  write_row(out, count, advance(y, p.y.dtype, first_of(p.y)), p.y.dtype, p.y.step);
}

}  // namespace

void scan_step(const ScanParams& p, BT_SCAN_INPUTS, void* y, void* state) {
  const ScanInputs in = BT_GATHER_SCAN_INPUTS;
  const i64 strips = ceil_div(p.channels, kChannels), cost = kChannels * p.size * (p.kind == kPerState ? 4 : 1);
  with_arithmetic_type(p.x.dtype, [&]<typename A>(A) {
    const auto step = p.kind == kPerState ? step_channels<A, true> : step_channels<A, false>;
    parallel_for(p.sequences * p.heads * strips, cost, [&](i64 begin, i64 end) {
      for (i64 task = begin; task < end; ++task) {
        const i64 head = task / strips;
        step(p, in, strip_of(p, in, head / p.heads, head % p.heads, task % strips * kChannels), y, state);
      }
    });
  });
}

}  // namespace bt::cpu::BT_ISA
