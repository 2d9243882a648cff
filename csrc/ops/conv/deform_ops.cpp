// A deformable convolution is a product with its samples, which exist for one tile of outputs at a time.
#include <ATen/Context.h>

#include "host/basic_pointwise.h"
#include "host/library.h"
#include "host/pointwise.h"
#include "ops/conv/deform_gpu.h"
#include "ops/conv/geometry.h"
#include "ops/linear/linear_ops.h"

namespace bt {
namespace {

Tensor product(const Tensor& a, const Tensor& b) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  return matmul(a, b);
}

Geometry check_deform(const Check& check, const Tensor& x, const Tensor& offset, const Tensor& weight,
                      const OptionalTensor& mask, at::IntArrayRef stride, at::IntArrayRef padding,
                      at::IntArrayRef dilation) {
  check_images(check, "x", x);
  check.floating("weight", weight);
  check.rank("weight", weight, 4, "[out, in / groups, kH, kW]");
  const SymInt channels = x.sym_size(1), each = weight.sym_size(1), taps = weight.sym_size(2) * weight.sym_size(3);
  check.that(channels.sym_gt(0), "x", "must have a channel, got shape ", x.sym_sizes());
  check.that(holds(each.sym_gt(0)) && holds((channels % each).sym_eq(0)) &&
                 holds((weight.sym_size(0) % (channels / each)).sym_eq(0)),
             "weight", "must part its outputs and the ", channels, " channels of x into as many groups, got shape ",
             weight.sym_sizes());
  Geometry g(check, x, weight, 2, {stride, padding, dilation, (channels / each).guard_int(__FILE__, __LINE__)});

  check.floating("offset", offset);
  check.rank("offset", offset, 4, "[N, 2 groups kH kW, rows, columns]");
  const SymInt groups = offset.sym_size(1) / (taps * 2);
  check.that(holds(groups.sym_gt(0)) && holds((channels % groups).sym_eq(0)), "offset", "must have ", taps * 2,
             " channels for each of some equal groups of the ", channels, " of x, got shape ", offset.sym_sizes());
  check.shape("offset", offset, {g.result[0], groups * taps * 2, g.result[2], g.result[3]});
  check.floating("mask", mask, {g.result[0], groups * taps, g.result[2], g.result[3]});
  return g;
}

// The operands as the kernels take them, and the tile that they are at.
class Tiles {
 public:
  Tiles(const Check& check, const Geometry& g, const Tensor& images, const Tensor& offset, const Tensor& weight,
        const OptionalTensor& given_mask, at::ScalarType dtype)
      : x(dense_images(check, images, true, dtype)),
        offsets(dense_images(check, offset, false, arithmetic_type(x))),
        mask(given(given_mask) ? dense_images(check, *given_mask, false, arithmetic_type(x)) : Tensor()),
        groups(g.groups),
        taps(weight.size(2) * weight.size(3)),
        inputs(weight.size(1)),
        outputs(weight.size(0) / groups),
        filters(dense_images(check, weight, true, dtype).permute({0, 2, 3, 1}).view({groups, outputs, taps * inputs})),
        check_(check) {
    const auto axis = [&](int d) {
      return DeformAxis{weight.size(2 + d), g.stride[d], g.padding[d], g.dilation[d], offset.size(2 + d)};
    };
    p.x = describe_images(x, true);
    p.y_axis = axis(0);
    p.x_axis = axis(1);
    p.groups = offset.size(1) / (2 * taps);
    p.masked = mask.defined();
    p.in_order = at::globalContext().deterministicAlgorithms();
  }

  template <typename Body>
  void for_each(Body&& body) {
    const i64 maximum = max<i64>((check_.on_cpu() ? 1 << 19 : 1 << 25) / (taps * p.x.inner), 192);
    const i64 plane = p.y_axis.count * p.x_axis.count, images = max<i64>(maximum / plane, 1),
              run = ceil_div(plane, ceil_div(plane, maximum));
    for (p.first_image = 0; p.first_image < p.x.planes; p.first_image += images) {
      for (p.first_output = 0; p.first_output < plane; p.first_output += run) {
        p.images = min(images, p.x.planes - p.first_image);
        p.outputs = min(run, plane - p.first_output);
        body();
      }
    }
  }

  i64 rows() const { return p.images * p.outputs; }

  // The tile's share of a dense result, as [groups, images, outputs, channels of a group].
  Tensor share_of(const Tensor& y) const {
    return y.view({y.size(0), groups, outputs, -1})
        .narrow(0, p.first_image, p.images)
        .narrow(3, p.first_output, p.outputs)
        .permute({1, 0, 3, 2});
  }

  // [groups, rows, taps inputs]
  Tensor samples() const {
    const Tensor found = allocate(x, {rows(), taps, groups, inputs});
    if (check_.on_cpu()) {
      cpu::launch(cpu::deform_sample, p, x, offsets, mask, found);
    } else {
      gpu::launch<gpu::DeformSample>(gpu::flat_blocks(gpu::sample_count(p), gpu::group_width(p)), p, x, offsets, mask,
                                     found);
    }
    return dense_images(check_, found.permute({2, 0, 1, 3}), false).view({groups, rows(), -1});
  }

  // The reverse of that change of order.
  Tensor ungrouped(const Tensor& t) const {
    return dense_images(check_, t.view({groups, rows(), taps, inputs}).permute({1, 2, 0, 3}), false);
  }

  void grad_offsets_and_mask(const Tensor& grad_samples, const Tensor& grad_offsets, const Tensor& grad_mask) const {
    if (check_.on_cpu())
      return cpu::launch(cpu::deform_grad_offsets, p, x, offsets, mask, grad_samples, grad_offsets, grad_mask);
    gpu::launch<gpu::DeformGradOffsets>(
        ceil_div(gpu::sample_count(p) * gpu::DeformGradOffsets::lanes(p), gpu::kFlatThreads), p, x, offsets, mask,
        grad_samples, grad_offsets, grad_mask);
  }

  void grad_input(const Tensor& grad_samples, const Tensor& grad_x) const {
    if (check_.on_cpu()) return cpu::launch(cpu::deform_grad_input, p, offsets, mask, grad_samples, grad_x);
    gpu::launch<gpu::DeformGradInput>(ceil_div(gpu::DeformGradInput::tasks(p) * p.x.inner, gpu::kFlatThreads), p,
                                      offsets, mask, grad_samples, grad_x);
  }

  const Tensor x, offsets, mask;
  const i64 groups, taps, inputs, outputs;  // the last two of each group
  const Tensor filters;                     // [groups, outputs, taps inputs]

 private:
  const Check& check_;
  DeformParams p = {};
};

Tensor deform_conv2d(const Tensor& x, const Tensor& offset, const Tensor& weight, const OptionalTensor& bias,
                     at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef dilation,
                     const OptionalTensor& mask) {
  const Check check("deform_conv2d", "x", x);
  const Geometry g = check_deform(check, x, offset, weight, mask, stride, padding, dilation);
  check.floating("bias", bias, {weight.sym_size(0)});
  const Tensor y = allocate_following(x, g.result, x.scalar_type(), {&x});
  if (check.fake() || y.numel() == 0) return y;

  Tiles tiles(check, g, x, offset, weight, mask, check.on_cpu() ? arithmetic_type(x) : x.scalar_type());
  const Tensor shift = given(bias) ? bias->view({tiles.groups, 1, 1, tiles.outputs}) : Tensor();
  tiles.for_each([&] {
    const Tensor to = tiles.share_of(y), sums = product(tiles.samples(), tiles.filters.mT()).view(to.sizes());
    pointwise<Add>(check, to.sizes(), {to}, {sums, given(bias) ? PointwiseArg(shift) : PointwiseArg(0.0)}, {{1.0}});
  });
  return y;
}

// The gradients of x, the offset, the weight and the mask, in the arithmetic type.
std::tuple<Tensor, Tensor, Tensor, Tensor> deform_backward(const Tensor& grad, const Tensor& x, const Tensor& offset,
                                                           const Tensor& weight, at::IntArrayRef stride,
                                                           at::IntArrayRef padding, at::IntArrayRef dilation,
                                                           const OptionalTensor& mask, bool wants_x,
                                                           bool wants_weight) {
  const Check check("_deform_conv2d_backward", "x", x);
  const Geometry g = check_deform(check, x, offset, weight, mask, stride, padding, dilation);
  check.dtype("grad", grad, x.scalar_type());
  check.shape("grad", grad, g.result);
  const at::ScalarType wide = arithmetic_type(x);
  const auto allocate_like = [&](bool wanted, const Tensor& t, bool channels_last = false) {
    if (!wanted) return allocate(x, {0}, wide);
    const Tensor found = allocate_images(x, t.sym_sizes(), wide, channels_last);
    return check.fake() ? found : found.zero_();
  };
  const Tensor grad_offset = allocate_like(true, offset), grad_mask = allocate_like(given(mask), mask.value_or(x));
  if (check.fake() || grad.numel() == 0)
    return {allocate_like(wants_x, x, has_channels_last(x)), grad_offset, allocate_like(wants_weight, weight),
            grad_mask};

  Tiles tiles(check, g, x, offset, weight, mask, wide);
  const Tensor grad_x = allocate_like(wants_x, x, true), grad_weight = allocate_like(wants_weight, weight);
  const Tensor dense = dense_images(check, grad, has_channels_last(grad), wide);
  tiles.for_each([&] {
    const Tensor tile_grad = tiles.share_of(dense).reshape({tiles.groups, tiles.rows(), tiles.outputs});
    if (wants_weight) {
      const Tensor share = product(tile_grad.mT(), tiles.samples()).view({weight.size(0), tiles.taps, tiles.inputs});
      grad_weight.flatten(2).add_(share.mT());
    }
    const Tensor grad_samples = tiles.ungrouped(product(tile_grad, tiles.filters));
    tiles.grad_offsets_and_mask(grad_samples, grad_offset, grad_mask);
    if (wants_x) tiles.grad_input(grad_samples, grad_x);
  });
  if (!wants_x || has_channels_last(x)) return {grad_x, grad_offset, grad_weight, grad_mask};
  const Tensor planes = allocate(grad_x);
  copy_into(check, planes, grad_x);
  return {planes, grad_offset, grad_weight, grad_mask};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  define(m,
         "deform_conv2d(Tensor x, Tensor offset, Tensor weight, Tensor? bias=None, int[2] stride=1, int[2] padding=0, "
         "int[2] dilation=1, Tensor? mask=None) -> Tensor",
         deform_conv2d);
  define(m,
         "_deform_conv2d_backward(Tensor grad, Tensor x, Tensor offset, Tensor weight, int[2] stride, int[2] padding, "
         "int[2] dilation, Tensor? mask, bool wants_x, bool wants_weight) -> (Tensor, Tensor, Tensor, Tensor)",
         deform_backward);
}

}  // namespace bt
