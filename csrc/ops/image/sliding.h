// The host's side of ops/image/windows.h.
#pragma once
#include "host/images.h"
#include "ops/image/windows.h"

namespace bt {

// Pairs are (y, x), and the padding is in F.pad's order.
struct Sliding {
  Extents taps, stride, padding;
  Border border;

  // Along axis 0 or 1, of this many pixels.
  i64 before(int axis) const { return padding[2 - 2 * axis]; }
  i64 after(int axis) const { return padding[3 - 2 * axis]; }
  SymInt count(int axis, const SymInt& size) const {
    return (size + (before(axis) + after(axis) - taps[axis])) / stride[axis] + 1;
  }

  // Both tensors are dense in that layout.
  WindowParams params(const Tensor& image, const Tensor& windows, bool channels_last) const;
};

Border parse_border(const Check& check, std::string_view mode);

// That an axis of this size can be padded so.
void check_padding(const Check& check, const Sliding& sliding, int axis, const SymInt& size);

void run_unfold(const Check& check, const Sliding& sliding, const Tensor& image, const Tensor& windows,
                bool channels_last);
void run_fold(const Check& check, const Sliding& sliding, const Tensor& windows, const Tensor& image,
              bool channels_last);

}  // namespace bt
