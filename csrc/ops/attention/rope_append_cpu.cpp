// Memory-bound: no AVX-512 build.
#include "ops/attention/rope_append.h"

#include "cpu/block.h"
#include "cpu/rms_row.h"
#include "cpu/rows.h"
#include "cpu/threads.h"

namespace bt::cpu::BT_ISA {
namespace {

template <typename A>
BT_FN void rotate(const RopeAppendParams& p, const A* __restrict cos, const A* __restrict sin, A* __restrict head) {
  const i64 pairs = p.pairs;
  if (p.interleaved) {
    for (i64 i = 0; i < pairs; ++i) {
      const A a = head[2 * i], b = head[2 * i + 1];
      head[2 * i] = a * cos[i] - b * sin[i];
      head[2 * i + 1] = a * sin[i] + b * cos[i];
    }
    return;
  }
  for_lanes<A>(pairs, [=](i64 i, auto count) BT_INLINE {
    const Vec<A> a = load(head + i, count), b = load(head + pairs + i, count);
    const Vec<A> c = load(cos + i, count), s = load(sin + i, count);
    store(head + i, a * c - b * s, count);
    store(head + pairs + i, a * s + b * c, count);
  });
}

}  // namespace

void rope_append(const RopeAppendParams& p, const void* qkv, const void* cos, const void* sin, const void* start,
                 const void* q_weight, const void* k_weight, void* q, void* k_cache, void* v_cache) {
  with_arithmetic_type(p.qkv.dtype, [&]<typename A>(A) {
    const i64 pitch = round_up(p.width, kLanes<A>);
    parallel_for(p.batch * p.length, all_heads(p) * p.width, [&](i64 begin, i64 end) {
      const Scratch<A> heads((p.heads + p.kv_heads) * pitch), staging(4 * pitch);
      const A shift = value_of<A>(p.weight_offset), eps = value_of<A>(p.eps);
      const A* q_gains = q_weight ? gains(q_weight, p.q_weight, shift, p.width, staging.get()) : nullptr;
      const A* k_gains = k_weight ? gains(k_weight, p.k_weight, shift, p.width, staging + pitch) : nullptr;

      for (i64 token = begin; token < end; ++token) {
        const i64 b = token / p.length, l = token % p.length, row = read_index(start, p.start, b) + l;
        const auto angles = [&](const void* table, const Operand& t, A* room) {
          return read_row(advance(table, t.dtype, offset(t, b, l)), t.dtype, t.step, p.pairs, room);
        };
        const A *cosines = angles(cos, p.cos, staging + 2 * pitch), *sines = angles(sin, p.sin, staging + 3 * pitch);
        const Block from = {advance(qkv, p.qkv.dtype, offset(p.qkv, b, l)), p.qkv.dtype, p.qkv.stride[2], p.qkv.step};
        read_block<A>(from, p.heads + p.kv_heads, p.width, heads, pitch);

        for (i64 h = 0; h < p.heads + p.kv_heads; ++h) {
          A* head = heads + h * pitch;
          const bool is_query = h < p.heads;
          if (const A* gain = is_query ? q_gains : k_gains) normalise_in_place(head, gain, p.width, eps);
          rotate(p, cosines, sines, head);
          const Operand& t = is_query ? p.q : p.k_cache;
          const i64 at = is_query ? offset(t, b, l, h) : offset(t, b, row, h - p.heads);
          write_row(head, p.width, advance(is_query ? q : k_cache, t.dtype, at), t.dtype, t.step);
        }
        for (i64 h = 0; h < p.kv_heads; ++h) {
          const Operand& t = p.v_cache;
          copy_row(from.at(p.heads + p.kv_heads + h, 0).data, from.dtype, from.step, p.width,
                   advance(v_cache, t.dtype, offset(t, b, row, h)), t.dtype, t.step);
        }
      }
    });
  });
}

}  // namespace bt::cpu::BT_ISA
