#include "ops/recurrent/delta_cpu.h"

namespace bt::cpu::BT_ISA {
namespace {

using namespace delta;

// A task is a strip of one state's columns, which are independent: how they are split does not change a bit.
template <typename A>
void forward(const Inputs& in, const void* initial, const void* offsets, void* o, void* states) {
  const DeltaParams& p = in.p;
  const i64 size = p.key_size, count = p.sequences * p.value_heads, group = p.value_heads / p.heads;
  const i64 strip = round_up(ceil_div(p.value_size, ceil_div<i64>(thread_count(), count)), kPanelWidth<A>);
  const i64 strips = ceil_div(p.value_size, strip);

  const auto run = [&](i64 first_task, i64 last_task) {
    Chunk<A> chunk(in);
    const Buffer<A> staging(size, strip);
    for (i64 task = first_task; task < last_task; ++task) {
      const i64 sequence = task / strips / p.value_heads, head = task / strips % p.value_heads;
      const i64 column = task % strips * strip, width = min(strip, p.value_size - column);
      const TokenRange tokens = tokens_of_sequence(p, offsets, sequence);
      const Block source = initial ? state_of(initial, p.initial, sequence, head).at(0, column) : Block{};
      const Block target = state_of(states, p.state, sequence, head).at(0, column);

      // A state whose rows are whole vectors is used in place.
      const auto usable = [&](const Block& b) {
        return b.dtype == DTypeOf<A>::value && b.step == 1 && width % kLanes<A> == 0;
      };
      const auto in_place = [](const Block& b) {
        return Rows<A>{static_cast<A*>(const_cast<void*>(b.data)), b.stride};
      };
      const Rows<A> state = usable(target) ? in_place(target) : staging.rows();
      const bool direct = usable(source) && tokens.begin < tokens.end;
      if (!direct) read_state(source, size, width, state);

      for (i64 token = tokens.begin; token < tokens.end; token += kChunk) {
        chunk.read_keys(tokens, token, head / group, true);
        chunk.read_gates(head);
        chunk.run(head, column, width, direct && token == tokens.begin ? in_place(source) : state, state);
        write_rows(chunk.sums.from(chunk.n), chunk.n, width,
                   tokens_of(o, p.o, tokens.batch, token, head).at(0, column));
      }
      if (!usable(target)) write_rows(state, size, width, target);
    }
  };
  // Equal tasks stay with their thread from call to call, and so do their states in its cache.
  const i64 cost = (p.length + 1) * size * strip / 4;
  if (p.offsets.dtype == kAbsent) return parallel_for(count * strips, cost, run);
  parallel_tasks(count * strips, cost, [&](i64 task) { run(task, task + 1); });
}

}  // namespace

void delta_rule(const DeltaParams& p, const void* q, const void* k, const void* v, const void* g, const void* beta,
                const void* initial, const void* offsets, void* o, void* state) {
  with_arithmetic_type(p.q.dtype,
                       [&]<typename A>(A) { forward<A>({p, q, k, v, g, beta}, initial, offsets, o, state); });
}

}  // namespace bt::cpu::BT_ISA
