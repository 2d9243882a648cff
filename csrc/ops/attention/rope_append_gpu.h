#pragma once
#include "gpu/rows.h"
#include "ops/attention/rope_append.h"

namespace bt {
namespace gpu {

// A team of threads has one head of one token.
struct RopeAppend {
  typedef RopeAppendParams Params;
  typedef RowShared Shared;
  BT_CONST int kThreads = kRowThreads;

  // `count` elements of a head, from `first` on and `jump` apart.
  static BT_FN Span part(Span head, i64 first, int jump, i64 count) {
    return {head.first + first * head.step, jump * head.step, count, head.dtype, head.vectorizable && jump == 1};
  }

  struct Head {
    BT_GLOBAL const void *source, *weight;
    Span from, gains;
    float rstd, weight_offset;
  };

  static BT_FN Pack load_normed(Head head, i64 first, int jump, i64 count) {
    Pack v = load(head.source, part(head.from, first, jump, count));
    if (head.gains.dtype == kAbsent) return v;
    const Pack gains = load(head.weight, part(head.gains, first, jump, count));
    BT_UNROLL
    for (int i = 0; i < kPack; ++i) v.v[i] = v.v[i] * head.rstd * (gains.v[i] + head.weight_offset);
    return v;
  }

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* qkv,
                        BT_GLOBAL const void* cos, BT_GLOBAL const void* sin, BT_GLOBAL const void* starts,
                        BT_GLOBAL const void* q_weight, BT_GLOBAL const void* k_weight, BT_GLOBAL void* q,
                        BT_GLOBAL void* k_cache, BT_GLOBAL void* v_cache) {
    const Row row = row_of(at, p.batch * p.length * all_heads(p), p.width);
    i64 b = row.width > 0 ? row.index : 0;
    const i64 h = pop_index(b, all_heads(p)), l = pop_index(b, p.length);
    const bool is_query = h < p.heads, is_value = h >= p.heads + p.kv_heads;
    Head head = {qkv,
                 is_query ? q_weight : k_weight,
                 span(p.qkv, offset(p.qkv, b, l, h), 0, p.width),
                 is_query ? span(p.q_weight, 0, 0, p.width) : span(p.k_weight, 0, 0, p.width),
                 0.0f,
                 p.weight_offset.value};
    if (is_value) head.gains.dtype = kAbsent;

    if (p.q_weight.dtype != kAbsent || p.k_weight.dtype != kAbsent) {
      float squares = 0.0f;
      for (i64 column = row.first; column < row.width; column += row.jump) {
        const Pack v = load(qkv, part(head.from, column, 1, p.width - column));
        BT_UNROLL
        for (int i = 0; i < kPack; ++i) squares += v.v[i] * v.v[i];
      }
      head.rstd = math::rsqrt(reduce_row<Sum>(at, shared, row, squares) / float(p.width) + p.eps.value);
    }
    if (row.width == 0) return;

    const i64 start = read_index(starts, p.start, b);
    if (start < 0 || start > p.capacity - p.length) {
      if (row.leader && l + h == 0)
        report(at, "brotensor::qkv_rope_append: start must leave room in the cache, got ", start);
      return;
    }
    BT_GLOBAL void* target = is_query ? q : is_value ? v_cache : k_cache;
    const Span to = is_query   ? span(p.q, offset(p.q, b, l, h), 0, p.width)
                    : is_value ? span(p.v_cache, offset(p.v_cache, b, start + l, h - p.heads - p.kv_heads), 0, p.width)
                               : span(p.k_cache, offset(p.k_cache, b, start + l, h - p.heads), 0, p.width);

    const i64 pairs = is_value ? 0 : p.pairs, partner = p.interleaved ? 1 : pairs;
    const int jump = p.interleaved ? 2 : 1;
    for (i64 pair = row.first; pair < pairs; pair += row.jump) {
      const Pack x = load_normed(head, pair * jump, jump, pairs - pair);
      const Pack y = load_normed(head, pair * jump + partner, jump, pairs - pair);
      const Pack c = load(cos, span(p.cos, offset(p.cos, b, l), pair, pairs));
      const Pack s = load(sin, span(p.sin, offset(p.sin, b, l), pair, pairs));
      Pack turned_x, turned_y;
      BT_UNROLL
      for (int i = 0; i < kPack; ++i) {
        turned_x.v[i] = x.v[i] * c.v[i] - y.v[i] * s.v[i];
        turned_y.v[i] = x.v[i] * s.v[i] + y.v[i] * c.v[i];
      }
      store(target, part(to, pair * jump, jump, pairs - pair), turned_x);
      store(target, part(to, pair * jump + partner, jump, pairs - pair), turned_y);
    }
    for (i64 column = 2 * pairs + row.first; column < p.width; column += row.jump)
      store(target, part(to, column, 1, p.width - column), load_normed(head, column, 1, p.width - column));
  }
};

BT_KERNEL(RopeAppend)

}  // namespace gpu
}  // namespace bt
