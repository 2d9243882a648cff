// Padding, unfolding and max pooling.
#include "host/library.h"
#include "ops/image/sliding.h"
#include "ops/image/windows_gpu.h"

namespace bt {

WindowParams Sliding::params(const Tensor& image, const Tensor& windows, bool channels_last) const {
  const Images from = describe_images(image, channels_last);
  const auto axis = [&](int d, i64 size) {
    return WindowAxis{size, before(d), size + before(d) + after(d), taps[d], stride[d], count(d, size).expect_int()};
  };
  return {from, describe_images(windows, channels_last), axis(0, from.height), axis(1, from.width), border};
}

Border parse_border(const Check& check, std::string_view mode) {
  check.that(mode == "zeros" || mode == "reflect" || mode == "replicate", "mode",
             "must be zeros, reflect or replicate, got '", mode, "'");
  return mode == "zeros" ? kZeros : mode == "reflect" ? kReflect : kReplicate;
}

void check_padding(const Check& check, const Sliding& sliding, int axis, const SymInt& size) {
  const i64 before = sliding.before(axis), after = sliding.after(axis), maximum = max(before, after);
  const i64 cropped = max<i64>(-before, 0) + max<i64>(-after, 0);
  check.that(size.sym_ge(cropped), "padding", "must not crop more than the ", size, " there are, got ", before, " and ",
             after);
  if (sliding.border == kZeros || maximum <= 0) return;
  check.that(size.sym_gt(sliding.border == kReflect ? maximum : 0), "padding", "must be ",
             sliding.border == kReflect ? "less than the size to reflect" : "0 to replicate", ", got ", maximum,
             " for a size of ", size);
}

void run_unfold(const Check& check, const Sliding& sliding, const Tensor& image, const Tensor& windows,
                bool channels_last) {
  if (check.fake() || windows.numel() == 0) return;
  if (image.numel() == 0) {
    windows.zero_();
    return;
  }
  const Tensor dense = dense_images(check, image, channels_last, windows.scalar_type());
  const WindowParams p = sliding.params(dense, windows, channels_last);
  if (check.on_cpu()) return cpu::launch(cpu::unfold, p, dense, windows);
  gpu::launch<gpu::Unfold>(gpu::pixel_blocks(p.windows), p, dense, windows);
}

void run_fold(const Check& check, const Sliding& sliding, const Tensor& windows, const Tensor& image,
              bool channels_last) {
  if (check.fake() || image.numel() == 0) return;
  if (windows.numel() == 0) {
    image.zero_();
    return;
  }
  const Tensor dense = dense_images(check, windows, channels_last);
  const WindowParams p = sliding.params(image, dense, channels_last);
  if (check.on_cpu()) return cpu::launch(cpu::fold, p, dense, image);
  gpu::launch<gpu::Fold>(gpu::pixel_blocks(p.image), p, dense, image);
}

namespace {

template <int kAxes>
Tensor pad(const Tensor& x, at::IntArrayRef padding, std::string_view mode) {
  const Check check(kAxes == 1 ? "pad1d" : "pad2d", "x", x);
  check_images(check, "x", x, kAxes);
  Sliding sliding = {
      {1, 1}, {1, 1}, extents(check, "padding", padding, 2 * kAxes, -kMaxExtent), parse_border(check, mode)};
  sliding.padding.resize(4, 0);
  Shape shape(x.sym_sizes().begin(), x.sym_sizes().end());
  for (int axis = 2 - kAxes; axis < 2; ++axis) {
    check_padding(check, sliding, axis, x.sym_size(axis - 2));
    shape[kAxes + axis] += sliding.before(axis) + sliding.after(axis);
  }
  const bool channels_last = has_channels_last(x);
  const Tensor y = allocate_images(x, shape, x.scalar_type(), channels_last);
  run_unfold(check, sliding, x, y, channels_last);
  return y;
}

Sliding parse_unfolding(const Check& check, at::IntArrayRef kernel_size, at::IntArrayRef stride,
                        at::IntArrayRef padding, std::string_view mode) {
  return {extents(check, "kernel_size", kernel_size, 2, 1), extents(check, "stride", stride, 2, 1),
          extents(check, "padding", padding, 4, -kMaxExtent), parse_border(check, mode)};
}

void check_fit(const Check& check, const Sliding& sliding, int axis, const SymInt& size) {
  const SymInt padded = size + (sliding.before(axis) + sliding.after(axis));
  check.that(padded.sym_ge(sliding.taps[axis]), "kernel_size", "must fit in the padded size of ", padded, ", got ",
             sliding.taps[axis]);
}

Tensor unfold2d(const Tensor& x, at::IntArrayRef kernel_size, at::IntArrayRef stride, at::IntArrayRef padding,
                std::string_view mode) {
  const Check check("unfold2d", "x", x);
  check_images(check, "x", x);
  const Sliding sliding = parse_unfolding(check, kernel_size, stride, padding, mode);
  Shape shape = {x.sym_size(0), x.sym_size(1), sliding.taps[0] * sliding.taps[1]};
  for (int axis = 0; axis < 2; ++axis) {
    check_padding(check, sliding, axis, x.sym_size(2 + axis));
    check_fit(check, sliding, axis, x.sym_size(2 + axis));
    shape.push_back(sliding.count(axis, x.sym_size(2 + axis)));
  }
  const Tensor windows = allocate(x, shape);
  run_unfold(check, sliding, x, windows, false);
  return windows;
}

// The transpose of unfold2d, and so of the paddings.
Tensor fold2d(const Tensor& windows, SymInt height, SymInt width, at::IntArrayRef kernel_size, at::IntArrayRef stride,
              at::IntArrayRef padding, std::string_view mode) {
  const Check check("_fold2d", "windows", windows);
  check.rank("windows", windows, 5, "[N, C, taps, rows, columns]");
  const Sliding sliding = parse_unfolding(check, kernel_size, stride, padding, mode);
  const bool pads = sliding.taps[0] * sliding.taps[1] == 1 && sliding.stride[0] * sliding.stride[1] == 1;
  Shape shape = {windows.sym_size(0), windows.sym_size(1), sliding.taps[0] * sliding.taps[1]};
  for (int axis = 0; axis < 2; ++axis) {
    const SymInt& size = axis ? width : height;
    check_extent(check, axis ? "width" : "height", size, 0);
    check_padding(check, sliding, axis, size);
    if (!pads) check_fit(check, sliding, axis, size);
    shape.push_back(sliding.count(axis, size));
  }
  check.shape("windows", windows, shape);
  const bool channels_last = pads && has_channels_last(windows);
  const Tensor image =
      allocate_images(windows, {shape[0], shape[1], height, width}, windows.scalar_type(), channels_last);
  run_fold(check, sliding, windows, image, channels_last);
  return image;
}

// The windows, and the shape of the result.
std::pair<Sliding, Shape> parse_pooling(const Check& check, const char* name, c10::SymIntArrayRef image,
                                        at::IntArrayRef kernel_size, at::IntArrayRef stride, at::IntArrayRef padding) {
  const Extents pads = extents(check, "padding", padding, 2, 0);
  const Sliding sliding = parse_unfolding(check, kernel_size, stride.empty() ? kernel_size : stride,
                                          {pads[1], pads[1], pads[0], pads[0]}, "zeros");
  Shape shape = {image[0], image[1]};
  for (int axis = 0; axis < 2; ++axis) {
    check.that(2 * pads[axis] <= sliding.taps[axis], "padding", "must be at most half of the kernel's ",
               sliding.taps[axis], ", got ", pads[axis]);
    check.that(image[2 + axis].sym_gt(0), name, "must have a pixel, got shape ", image);
    check_fit(check, sliding, axis, image[2 + axis]);
    shape.push_back(sliding.count(axis, image[2 + axis]));
  }
  // Kernels hold a place in 32 bits.
  check.that((image[2] * image[3]).maybe_as_int().value_or(0) <= kMaxExtent, name,
             "must have at most 2^30 pixels in a plane, got shape ", image);
  return {sliding, shape};
}

std::tuple<Tensor, Tensor> max_pool2d(const Tensor& x, at::IntArrayRef kernel_size, at::IntArrayRef stride,
                                      at::IntArrayRef padding) {
  const Check check("max_pool2d", "x", x);
  check_images(check, "x", x);
  const auto [sliding, shape] = parse_pooling(check, "x", x.sym_sizes(), kernel_size, stride, padding);
  const bool channels_last = has_channels_last(x);
  const Tensor y = allocate_images(x, shape, x.scalar_type(), channels_last);
  const Tensor indices = allocate_images(x, shape, at::kLong, channels_last);
  if (check.fake() || y.numel() == 0) return {y, indices};
  const Tensor dense = dense_images(check, x, channels_last);
  const WindowParams p = sliding.params(dense, y, channels_last);
  if (check.on_cpu()) {
    cpu::launch(cpu::max_pool, p, dense, y, indices);
  } else {
    gpu::launch<gpu::MaxPool>(gpu::pixel_blocks(p.windows), p, dense, y, indices);
  }
  return {y, indices};
}

Tensor max_pool2d_backward(const Tensor& grad, const Tensor& indices, SymInt height, SymInt width,
                           at::IntArrayRef kernel_size, at::IntArrayRef stride, at::IntArrayRef padding) {
  const Check check("_max_pool2d_backward", "grad", grad);
  check_images(check, "grad", grad);
  const Shape image = {grad.sym_size(0), grad.sym_size(1), height, width};
  const auto [sliding, shape] = parse_pooling(check, "height", image, kernel_size, stride, padding);
  check.shape("grad", grad, shape);
  check.dtype("indices", indices, at::kLong);
  check.shape("indices", indices, shape);
  const bool channels_last = has_channels_last(indices);
  const Tensor grad_x = allocate_images(grad, image, grad.scalar_type(), channels_last);
  if (check.fake() || grad_x.numel() == 0) return grad_x;
  const Tensor dense = dense_images(check, grad, channels_last);
  const Tensor places =
      indices.contiguous(channels_last ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::Contiguous);
  if (const auto bad =
          check.first_out_of_range(places.as_strided({places.numel()}, {1}), 0, grad_x.size(2) * grad_x.size(3) - 1))
    check.fail("indices", "must name pixels, got ", *bad, " for ", height, " by ", width);
  const WindowParams p = sliding.params(grad_x, dense, channels_last);
  if (check.on_cpu()) {
    cpu::launch(cpu::max_unpool, p, dense, places, grad_x);
  } else {
    gpu::launch<gpu::MaxUnpool>(gpu::pixel_blocks(p.image), p, dense, places, grad_x);
  }
  return grad_x;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  define(m, "pad1d(Tensor x, int[2] padding, str mode=\"zeros\") -> Tensor", pad<1>);
  define(m, "pad2d(Tensor x, int[4] padding, str mode=\"zeros\") -> Tensor", pad<2>);
  define(m, "unfold2d(Tensor x, int[2] kernel_size, int[2] stride=1, int[4] padding=0, str mode=\"zeros\") -> Tensor",
         unfold2d);
  define(m,
         "_fold2d(Tensor windows, SymInt height, SymInt width, int[2] kernel_size, int[2] stride, int[4] padding, str "
         "mode) -> Tensor",
         fold2d);
  define(m, "max_pool2d(Tensor x, int[2] kernel_size, int[2] stride=[], int[2] padding=0) -> (Tensor, Tensor)",
         max_pool2d);
  define(m,
         "_max_pool2d_backward(Tensor grad, Tensor indices, SymInt height, SymInt width, int[2] kernel_size, int[2] "
         "stride, int[2] padding) -> Tensor",
         max_pool2d_backward);
}

}  // namespace bt
