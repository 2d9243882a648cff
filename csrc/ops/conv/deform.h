// The sampling of a deformable convolution, for one tile of its outputs. x has its channels last, so that the four
// corners of a sample are dense runs.
#pragma once
#include "common/images.h"
#include "cpu/kernel.h"

namespace bt {

struct DeformAxis {
  i64 taps, stride, padding, dilation, count;
};

// The offsets [N, groups, taps, 2, outputs] and the mask [N, groups, taps, outputs] are in the arithmetic type, as are
// all gradients. A tile is whole images, or a run of one image's outputs; its samples are [images, outputs, taps, C].
struct DeformParams {
  Images x;
  DeformAxis y_axis, x_axis;
  i64 groups;  // of channels that share their offsets
  i64 first_image, images, first_output, outputs;
  int masked;
  int in_order;  // whether a GPU must add to x's gradient in a fixed order
};

BT_FN i64 tap_count(BT_CONSTANT DeformParams& p) { return p.y_axis.taps * p.x_axis.taps; }
BT_FN i64 plane_size(BT_CONSTANT DeformParams& p) { return p.y_axis.count * p.x_axis.count; }

// One output of the tile.
struct DeformOutput {
  i64 image, index, top, left;
};

BT_FN DeformOutput deform_output(BT_CONSTANT DeformParams& p, i64 row) {
  const i64 image = fast_div(row, p.outputs), index = p.first_output + row - image * p.outputs,
            y = fast_div(index, p.x_axis.count);
  return {p.first_image + image, index, y * p.y_axis.stride - p.y_axis.padding,
          (index - y * p.x_axis.count) * p.x_axis.stride - p.x_axis.padding};
}

template <typename A>
struct Corners {
  i64 at[4];  // where the group's channels start in x, row by row, or -1 outside
  A down, right, mask;
  i64 mask_index, offset_index;  // the offset along x is a plane further
};

// Splits off the whole pixels before they are added, so that a far position keeps its fraction. NaN stays in that.
template <typename A>
BT_FN i64 whole_pixels(A offset, BT_LOCAL A& fraction) {
  const A far = A(1099511627776.0f);
  if (!(offset > -far && offset < far)) {
    fraction = offset != offset ? offset : A(0);
    return -i64(far);
  }
  const i64 whole = i64(offset) - (offset < A(i64(offset)));
  fraction = offset - A(whole);
  return whole;
}

template <typename A>
BT_FN Corners<A> corners_of(BT_CONSTANT DeformParams& p, BT_GLOBAL const A* offsets, BT_GLOBAL const A* mask,
                            DeformOutput o, i64 group, i64 tap) {
  Corners<A> c;
  const i64 plane = ((o.image * p.groups + group) * tap_count(p) + tap) * plane_size(p),
            tap_y = fast_div(tap, p.x_axis.taps);
  c.mask_index = plane + o.index;
  c.offset_index = 2 * plane + o.index;
  c.mask = p.masked ? A(mask[c.mask_index]) : A(1);
  const i64 y = o.top + tap_y * p.y_axis.dilation + whole_pixels(A(offsets[c.offset_index]), c.down);
  const i64 x = o.left + (tap - tap_y * p.x_axis.taps) * p.x_axis.dilation +
                whole_pixels(A(offsets[c.offset_index + plane_size(p)]), c.right);
  const i64 first = group * fast_div(p.x.inner, p.groups);
  BT_UNROLL
  for (int i = 0; i < 4; ++i) {
    const bool inside = u64(y + i / 2) < u64(p.x.height) && u64(x + i % 2) < u64(p.x.width);
    c.at[i] = inside ? pixel_offset(p.x, o.image, y + i / 2, x + i % 2) + first : -1;
  }
  return c;
}

template <typename A>
BT_FN A corner_weight(BT_LOCAL const Corners<A>& c, int i) {
  return c.mask * (i / 2 ? c.down : A(1) - c.down) * (i % 2 ? c.right : A(1) - c.right);
}

// Writes the gradients of a sample's offsets and mask. dots[i] is the sum over the channels of corner i's value times
// the sample's gradient.
template <typename A>
BT_FN void write_offset_and_mask_grads(BT_CONSTANT DeformParams& p, BT_LOCAL const Corners<A>& c,
                                       BT_LOCAL const A* dots, BT_GLOBAL A* grad_offsets, BT_GLOBAL A* grad_mask) {
  const A up = A(1) - c.down, left = A(1) - c.right;
  grad_offsets[c.offset_index] = c.mask * (left * (dots[2] - dots[0]) + c.right * (dots[3] - dots[1]));
  grad_offsets[c.offset_index + plane_size(p)] = c.mask * (up * (dots[1] - dots[0]) + c.down * (dots[3] - dots[2]));
  if (p.masked)
    grad_mask[c.mask_index] = up * (left * dots[0] + c.right * dots[1]) + c.down * (left * dots[2] + c.right * dots[3]);
}

// On a CPU, x and the samples are in the arithmetic type too.
BT_CPU_KERNEL(deform_sample, const DeformParams& p, const void* x, const void* offsets, const void* mask, void* samples)
BT_CPU_KERNEL(deform_grad_offsets, const DeformParams& p, const void* x, const void* offsets, const void* mask,
              const void* grad_samples, void* grad_offsets, void* grad_mask)
// Adds to grad_x.
BT_CPU_KERNEL(deform_grad_input, const DeformParams& p, const void* offsets, const void* mask, const void* grad_samples,
              void* grad_x)

}  // namespace bt
