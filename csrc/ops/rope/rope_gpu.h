#pragma once
#include "gpu/memory.h"
#include "ops/rope/rope.h"

namespace bt {
namespace gpu {

// A thread rotates eight pairs, or copies one pack of the features past them.
struct Rope {
  typedef RopeParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = kFlatThreads;

  static BT_FN i64 flat_width(BT_CONSTANT Params& p) { return round_up(p.pairs, kPack) + p.width - 2 * p.pairs; }

  static BT_FN void run(Place at, BT_SHARED Shared&, BT_CONSTANT Params& p, BT_GLOBAL const void* x,
                        BT_GLOBAL const void* cosines, BT_GLOBAL const void* sines, BT_GLOBAL void* y) {
    Cell cell = flat_cell(at, flat_width(p));
    const i64 h = peel(cell.row, p.heads), l = peel(cell.row, p.length), b = cell.row;
    if (b >= p.batch) return;
    const i64 from = offset(p.x, b, l, h), to = offset(p.y, b, l, h), pair = cell.column, end = 2 * p.pairs;
    if (pair >= p.pairs) {
      const i64 column = pair - round_up(p.pairs, kPack) + end;
      put(y, span(p.y, to, column, p.width), fetch(x, span(p.x, from, column, p.width)));
      return;
    }

    // The sixteen features lie in two packs, side by side or half the rotated width apart.
    const i64 first = p.interleaved ? 2 * pair : pair, second = p.interleaved ? first + kPack : pair + p.pairs;
    const i64 first_end = p.interleaved ? end : p.pairs;
    const Raw raw_u = fetch(x, span(p.x, from, first, first_end)), raw_v = fetch(x, span(p.x, from, second, end));
    const Raw raw_cos = fetch(cosines, span(p.cos, offset(p.cos, b, l), pair, p.pairs));
    const Pack sin = load(sines, span(p.sin, offset(p.sin, b, l), pair, p.pairs)), cos = unpack(raw_cos, p.cos.dtype);
    Pack u = unpack(raw_u, p.x.dtype), v = unpack(raw_v, p.x.dtype);
    if (p.interleaved) {
      BT_UNROLL
      for (int i = 0; i < kPack / 2; ++i) {
        rotate(u.v[2 * i], u.v[2 * i + 1], cos.v[i], sin.v[i]);
        rotate(v.v[2 * i], v.v[2 * i + 1], cos.v[i + kPack / 2], sin.v[i + kPack / 2]);
      }
    } else {
      BT_UNROLL
      for (int i = 0; i < kPack; ++i) rotate(u.v[i], v.v[i], cos.v[i], sin.v[i]);
    }
    store(y, span(p.y, to, first, first_end), u);
    store(y, span(p.y, to, second, end), v);
  }

  static BT_FN void rotate(BT_LOCAL float& a, BT_LOCAL float& b, float cos, float sin) {
    const float turned = a * cos - b * sin;
    b = b * cos + a * sin;
    a = turned;
  }
};

BT_KERNEL(Rope)

}  // namespace gpu
}  // namespace bt
