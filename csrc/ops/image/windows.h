// Windows that slide over a padded image. Padding itself is the case of one tap.
#pragma once
#include "common/images.h"
#include "cpu/kernel.h"

namespace bt {

enum Border : int { kZeros, kReflect, kReplicate };

// Tap k of window o is at position o stride + k of the padded axis, where the image starts at `before`.
struct WindowAxis {
  i64 size, before, padded, taps, stride, count;
};

// The pixel whose value a position of the padded axis has, or -1 for a zero.
BT_FN i64 source_pixel(BT_CONSTANT WindowAxis& axis, Border border, i64 position) {
  const i64 i = position - axis.before, last = axis.size - 1;
  if (i >= 0 && i <= last) return i;
  if (border == kZeros) return -1;
  if (border == kReplicate) return i < 0 ? 0 : last;
  return i < 0 ? -i : 2 * last - i;
}

// The padded positions that have pixel i's value. Side 0 is its own position, and sides 1 and 2 are in the padding
// before and after.
BT_FN Interval positions_of_pixel(BT_CONSTANT WindowAxis& axis, Border border, i64 i, int side) {
  const i64 last = axis.size - 1, edge = side == 1 ? 0 : last;
  if (side == 0) return clipped(axis.before + i, axis.before + i + 1, axis.padded);
  if (border == kReflect && i != edge)
    return clipped(axis.before + 2 * edge - i, axis.before + 2 * edge - i + 1, axis.padded);
  if (border != kReplicate || i != edge) return {0, 0};
  return side == 1 ? clipped(0, axis.before, axis.padded) : clipped(axis.before + axis.size, axis.padded, axis.padded);
}

// The windows that hold a padded position.
BT_FN Interval windows_over(BT_CONSTANT WindowAxis& axis, i64 position) {
  return clipped(signed_ceil_div(position - axis.taps + 1, axis.stride), fast_div(position, axis.stride) + 1,
                 axis.count);
}

// The pixels of window o that are not padding.
BT_FN Interval pixels_under(BT_CONSTANT WindowAxis& axis, i64 o) {
  return clipped(o * axis.stride - axis.before, o * axis.stride - axis.before + axis.taps, axis.size);
}

struct WindowParams {
  Images image, windows;  // for unfold and fold, the rows of `windows` are [y taps, x taps, y count]
  WindowAxis y, x;
  Border border;
};

// With channels last, there is one tap and the strides are 1.
BT_CPU_KERNEL(unfold, const WindowParams& p, const void* image, void* windows)
BT_CPU_KERNEL(fold, const WindowParams& p, const void* windows, void* image)

// An index is y width + x. The first of the largest values wins, but the last NaN beats all.
BT_CPU_KERNEL(max_pool, const WindowParams& p, const void* image, void* windows, i64* indices)
// An index that is outside the image is skipped.
BT_CPU_KERNEL(max_unpool, const WindowParams& p, const void* windows, const i64* indices, void* image)

}  // namespace bt
