#include "ops/conv/geometry.h"

namespace bt {

Geometry::Geometry(const Check& check, const Tensor& x, const Tensor& weight, i64 axes, const Given& given)
    : stride(extents(check, "stride", given.stride, axes, 1)),
      padding(extents(check, "padding", given.padding, axes, 0)),
      dilation(extents(check, "dilation", given.dilation, axes, 1)),
      output_padding(given.output_padding ? extents(check, "output_padding", *given.output_padding, axes, 0)
                                          : Extents(axes, 0)),
      groups(extent(check, "groups", given.groups, 1)),
      transposed(given.output_padding) {
  check_images(check, "x", x, axes);
  check.rank(
      "weight", weight, x.dim(),
      transposed ? "[in, out / groups] and a size for each axis" : "[out, in / groups] and a size for each axis");
  const SymInt channels = x.sym_size(1);
  check.that((channels % groups).sym_eq(0) & (weight.sym_size(0) % groups).sym_eq(0), "groups",
             "must divide the channels of x ", x.sym_sizes(), " and the first size of weight ", weight.sym_sizes(),
             ", got ", groups);
  const SymInt wanted = transposed ? channels : channels / groups;
  check.that(weight.sym_size(!transposed).sym_eq(wanted), "weight", "must take ", wanted, " channels, got shape ",
             weight.sym_sizes());

  result = {x.sym_size(0), transposed ? weight.sym_size(1) * groups : weight.sym_size(0)};
  for (i64 d = 0; d < axes; ++d) {
    const SymInt size = x.sym_size(2 + d), taps = weight.sym_size(2 + d), span = (taps - 1) * dilation[d] + 1;
    check.that(taps.sym_gt(0), "weight", "must have a tap along each axis, got shape ", weight.sym_sizes());
    check.that(size.sym_gt(0), "x", "must have a position along each axis, got shape ", x.sym_sizes());
    if (transposed) {
      check.that(output_padding[d] < max(stride[d], dilation[d]), "output_padding",
                 "must be less than the stride or the dilation, got ", output_padding[d]);
      result.push_back((size - 1) * stride[d] + span + (output_padding[d] - 2 * padding[d]));
      check.that(result.back().sym_gt(0), "padding", "must leave a result, got ", padding[d], " for x ", x.sym_sizes());
    } else {
      check.that(span.sym_le(size + 2 * padding[d]), "weight", "must fit in the padded size of ", size + 2 * padding[d],
                 ", got taps that span ", span);
      result.push_back((size + 2 * padding[d] - span) / stride[d] + 1);
    }
  }
}

}  // namespace bt
