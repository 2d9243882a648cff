// A thread finds the angles of eight pairs of a token, and turns those pairs in a few heads. Threads past the pairs
// copy a pack of the other features.
#pragma once
#include "gpu/dense.h"
#include "ops/rope/rope.h"

namespace bt {
namespace gpu {

struct RopeShare {
  i64 b, l, first_head, end_head, pair;
};

BT_FN i64 rope_columns(BT_CONSTANT RopeParams& p) { return round_up(p.pairs, kPack) + p.width - 2 * p.pairs; }

BT_CONST int kRopeHeads = 4;

// Heads share their angles only where that leaves enough threads to fill a GPU.
BT_FN int heads_per_thread(BT_CONSTANT RopeParams& p) { return p.batch * p.length * p.heads >= 16384 ? kRopeHeads : 1; }

BT_FN i64 rope_blocks(BT_CONSTANT RopeParams& p, int heads, i64 columns) {
  return flat_blocks(p.batch * p.length * ceil_div(p.heads, heads), columns);
}

BT_FN RopeShare rope_share(Place at, BT_CONSTANT RopeParams& p, int heads, i64 columns) {
  Cell cell = flat_cell(at, columns);
  const i64 head = pop_index(cell.row, ceil_div(p.heads, heads)) * heads, l = pop_index(cell.row, p.length);
  return {cell.row, l, head, min(head + heads, p.heads), cell.column};
}

BT_FN void rotate_pair(BT_LOCAL float& a, BT_LOCAL float& b, float cos, float sin) {
  const float rotated = a * cos - b * sin;
  b = b * cos + a * sin;
  a = rotated;
}

BT_FN void rotate_packs(BT_CONSTANT RopeParams& p, BT_LOCAL Pack& u, BT_LOCAL Pack& v, Pack cos, Pack sin) {
  if (p.interleaved) {
    BT_UNROLL
    for (int i = 0; i < kPack / 2; ++i) {
      rotate_pair(u.v[2 * i], u.v[2 * i + 1], cos.v[i], sin.v[i]);
      rotate_pair(v.v[2 * i], v.v[2 * i + 1], cos.v[i + kPack / 2], sin.v[i + kPack / 2]);
    }
  } else {
    BT_UNROLL
    for (int i = 0; i < kPack; ++i) rotate_pair(u.v[i], v.v[i], cos.v[i], sin.v[i]);
  }
}

// The dense path, which loads all its heads before it turns one. A head's packs start at `first` and `second`.
template <typename T>
BT_FN void rotate_dense_heads(BT_CONSTANT RopeParams& p, RopeShare own, int first, int second, Pack cos, Pack sin,
                              BT_GLOBAL const void* x, BT_GLOBAL void* y) {
  BT_GLOBAL const T* from = (BT_GLOBAL const T*)x + offset(p.x, own.b, own.l, own.first_head);
  BT_GLOBAL T* to = (BT_GLOBAL T*)y + offset(p.y, own.b, own.l, own.first_head);
  RawPack raw[kRopeHeads][2];
  BT_UNROLL
  for (int h = 0; h < kRopeHeads; ++h, from += p.x.stride[2]) {
    raw[h][0] = load_dense(from + first);
    raw[h][1] = load_dense(from + second);
  }
  BT_UNROLL
  for (int h = 0; h < kRopeHeads; ++h, to += p.y.stride[2]) {
    Pack u = unpack(raw[h][0], DTypeOf<T>::value), v = unpack(raw[h][1], DTypeOf<T>::value);
    rotate_packs(p, u, v, cos, sin);
    store_dense(to + first, u);
    store_dense(to + second, v);
  }
}

BT_FN void rotate_heads(BT_CONSTANT RopeParams& p, RopeShare own, Pack cos, Pack sin, BT_GLOBAL const void* x,
                        BT_GLOBAL void* y) {
  // The sixteen features lie in two packs, side by side or half the rotated width apart.
  const i64 end = 2 * p.pairs, first = p.interleaved ? 2 * own.pair : own.pair,
            first_end = p.interleaved ? end : p.pairs;
  const i64 second = p.interleaved ? first + kPack : own.pair + p.pairs;
  BT_UNROLL
  for (int i = 0; i < kPack; ++i) sin.v[i] = p.inverse ? -sin.v[i] : sin.v[i];
  if (own.end_head - own.first_head == kRopeHeads && own.pair < p.pairs && is_dense(p.x, p.pairs) &&
      is_dense(p.y, p.pairs)) {
    if (p.x.dtype == kBF16) return rotate_dense_heads<bf16>(p, own, int(first), int(second), cos, sin, x, y);
    if (p.x.dtype == kF16) return rotate_dense_heads<f16>(p, own, int(first), int(second), cos, sin, x, y);
  }
  for (i64 h = own.first_head; h < own.end_head; ++h) {
    const i64 from = offset(p.x, own.b, own.l, h), to = offset(p.y, own.b, own.l, h);
    if (own.pair >= p.pairs) {
      const i64 column = own.pair - round_up(p.pairs, kPack) + end;
      store_raw(y, span(p.y, to, column, p.width), load_raw(x, span(p.x, from, column, p.width)));
      continue;
    }
    const RawPack raw_u = load_raw(x, span(p.x, from, first, first_end)),
                  raw_v = load_raw(x, span(p.x, from, second, end));
    Pack u = unpack(raw_u, p.x.dtype), v = unpack(raw_v, p.x.dtype);
    rotate_packs(p, u, v, cos, sin);
    store(y, span(p.y, to, first, first_end), u);
    store(y, span(p.y, to, second, end), v);
  }
}

struct Rope {
  typedef RopeTablesParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = kFlatThreads, kResidentBlocks = 2;

  static BT_FN int heads(BT_CONSTANT Params& p) { return differ_by_head(p) ? 1 : heads_per_thread(p.base); }

  static BT_FN void run(Place at, BT_SHARED Shared&, BT_CONSTANT Params& p, BT_GLOBAL const void* x,
                        BT_GLOBAL const void* cosines, BT_GLOBAL const void* sines, BT_GLOBAL void* y) {
    const RopeShare own = rope_share(at, p.base, heads(p), rope_columns(p.base));
    if (own.b >= p.base.batch) return;
    const RawPack cos =
        load_raw(cosines, span(p.cos, offset(p.cos, own.b, own.l, own.first_head), own.pair, p.base.pairs));
    const RawPack sin =
        load_raw(sines, span(p.sin, offset(p.sin, own.b, own.l, own.first_head), own.pair, p.base.pairs));
    rotate_heads(p.base, own, unpack(cos, p.cos.dtype), unpack(sin, p.sin.dtype), x, y);
  }
};

struct RopeAxes {
  typedef RopeAxesParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = kFlatThreads, kResidentBlocks = 2;

  static BT_FN void run(Place at, BT_SHARED Shared&, BT_CONSTANT Params& p, BT_GLOBAL const void* x,
                        BT_GLOBAL const void* cosines, BT_GLOBAL const void* sines, BT_GLOBAL const void* positions,
                        BT_GLOBAL void* y) {
    const RopeShare own = rope_share(at, p.base, heads_per_thread(p.base), rope_columns(p.base));
    if (own.b >= p.base.batch) return;
    Pack cos = splat(0.0f), sin = cos;
    for (int axis = 0; axis < 3; ++axis) {
      const i64 row = position_of(p, positions, axis, own.b, own.l);
      if (row < 0 || row >= p.entries) {
        if (own.pair + own.first_head == 0)
          report(at, "brotensor::rope_apply_mrope: positions must name rows of the table, got ", row);
        return;
      }
      u32 chosen = 0;
      BT_UNROLL
      for (int i = 0; i < kPack; ++i) chosen |= u32(axis_of(p, int(own.pair) + i) == axis) << i;
      const i64 pairs = chosen ? p.base.pairs : 0;
      const RawPack raw = load_raw(cosines, span(p.cos, offset(p.cos, row), own.pair, pairs));
      const Pack row_sin = load(sines, span(p.sin, offset(p.sin, row), own.pair, pairs)),
                 row_cos = unpack(raw, p.cos.dtype);
      BT_UNROLL
      for (int i = 0; i < kPack; ++i) {
        cos.v[i] = chosen >> i & 1u ? row_cos.v[i] : cos.v[i];
        sin.v[i] = chosen >> i & 1u ? row_sin.v[i] : sin.v[i];
      }
    }
    rotate_heads(p.base, own, cos, sin, x, y);
  }
};

// The frequencies are passed in the params, so one launch serves this many pairs.
BT_CONST int kRopeSlice = 128;

struct RopeSliceParams {
  RopeComputedParams call;
  i64 first, count;
  u64 frequencies[kRopeSlice];
};

struct RopeComputed {
  typedef RopeSliceParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = kFlatThreads, kResidentBlocks = 2;

  static BT_FN void run(Place at, BT_SHARED Shared&, BT_CONSTANT Params& slice, BT_GLOBAL const void* x,
                        BT_GLOBAL const void* offsets, BT_GLOBAL void* y) {
    BT_CONSTANT RopeParams& p = slice.call.base;
    RopeShare own = rope_share(at, p, heads_per_thread(p), slice.count);
    if (own.b >= p.batch) return;
    const u64 position = u64(read_index(offsets, slice.call.offsets, own.b)) + u64(own.l);
    Pack cos, sin;
    BT_UNROLL
    for (int i = 0; i < kPack; ++i) {
      const Direction to = direction_of(position * slice.frequencies[own.pair + i]);
      cos.v[i] = to.cos;
      sin.v[i] = to.sin;
    }
    own.pair += slice.first;
    rotate_heads(p, own, cos, sin, x, y);
  }
};

BT_KERNEL(Rope)
BT_KERNEL(RopeAxes)
BT_KERNEL(RopeComputed)

}  // namespace gpu
}  // namespace bt
