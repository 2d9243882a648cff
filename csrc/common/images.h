#pragma once
#include "common/operand.h"

namespace bt {

// Dense images as [planes, height, width, inner]: [N C, H, W, 1], or with channels last [N, H, W, C]. A signal is an
// image of one row.
struct Images {
  i64 planes, height, width, inner;
  DType dtype;
  int vectorizable;  // as in Operand
};

BT_FN i64 pixel_offset(BT_CONSTANT Images& t, i64 plane, i64 y, i64 x) {
  return ((plane * t.height + y) * t.width + x) * t.inner;
}

// From `first` up to, but without, `end`.
struct Interval {
  i64 first, end;
};

BT_FN Interval clipped(i64 first, i64 end, i64 size) { return {max(first, i64(0)), min(end, size)}; }

}  // namespace bt
