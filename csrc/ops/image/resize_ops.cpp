#include "host/images.h"
#include "host/library.h"
#include "host/reduction.h"
#include "host/sum_reduction.h"
#include "ops/image/resize_gpu.h"

namespace bt {
namespace {

// How to resize. `halves` is the area rule on whole pairs, which leaves out the last pixel of an odd size.
struct Method {
  ResizeRule rule;
  bool align_corners = false, halves = false;

  ResizeAxis axis(i64 from, i64 to, bool transposed) const {
    // Past this, float32 no longer finds a pixel to within one, and exact fractions take over.
    constexpr i64 kFloatReach = 1 << 22;
    ResizeAxis a = {from, to, halves ? 2 * to : from, 0, to, 0, rule, transposed};
    if (rule < kLinear && max(from, to) < kFloatReach) a.ratio = float(from) / float(to);
    if (align_corners) {
      a.slope = from - 1;
      a.scale = max<i64>(to - 1, 1);
    } else if (rule != kNearest && rule != kArea) {
      a.slope = 2 * from;
      a.scale = 2 * to;
      a.start = rule == kNearestExact ? from : from - to;
    }
    return a;
  }
};

Method parse_method(const Check& check, std::string_view mode, int axes, bool align_corners) {
  const char* linear = axes == 1 ? "linear" : "bilinear";
  if (mode == linear) return {kLinear, align_corners};
  if (mode == "bicubic" && axes == 2) return {kCubic, align_corners};
  check.that(mode == "nearest" || mode == "nearest-exact" || mode == "area", "mode", "must be nearest, nearest-exact, ",
             linear, axes == 2 ? ", bicubic" : "", " or area, got '", mode, "'");
  check.that(!align_corners, "align_corners", "must be False with the mode ", mode, ", got True");
  return {mode == "area" ? kArea : mode == "nearest" ? kNearest : kNearestExact};
}

void run_resize(const Check& check, const Method& method, const Tensor& x, const Tensor& y, bool channels_last,
                bool transposed) {
  if (x.numel() == 0) {
    y.zero_();
    return;
  }
  const Tensor dense = dense_images(check, x, channels_last);
  const Images from = describe_images(dense, channels_last), to = describe_images(y, channels_last);
  const i64 pixels = from.height * from.width, outputs = to.height * to.width;
  if (method.rule == kArea && !method.halves && !transposed && outputs == 1) {
    if (check.on_cpu() && !channels_last && pixels >= 8 && pixels <= 1024)
      return cpu::launch(cpu::mean_of_planes, ResizeParams{from, to, {}, {}}, dense, y);
    const Tensor slices = dense.flatten(2);
    return run_chunked_sum(
        check, reduction_kernels<ScaledSum>(), slices.sizes(),
        {.in = {slices}, .result = {y.flatten(1)}, .settings = {.scalar = {1.0 / pixels}}, .across = channels_last});
  }
  const auto axis = [&](i64 a, i64 b) { return transposed ? method.axis(b, a, true) : method.axis(a, b, false); };
  const ResizeParams p = {from, to, axis(from.height, to.height), axis(from.width, to.width)};
  if (check.on_cpu()) return cpu::launch(cpu::resize, p, dense, y);
  using ByWarps = gpu::ResizeByWarps;
  if ((transposed || method.rule == kArea) && pixels >= ByWarps::kMinSources * outputs)
    return gpu::launch<ByWarps>(ceil_div(gpu::pixel_packs(to), ByWarps::kWarps), p, dense, y);
  gpu::launch<gpu::Resize>(gpu::pixel_blocks(to), p, dense, y);
}

// `size` has been checked, and has one value for each axis of x.
Tensor resized(const Check& check, const Method& method, const Tensor& x, c10::SymIntArrayRef size,
               bool transposed = false) {
  Shape shape = {x.sym_size(0), x.sym_size(1)};
  shape.append(size.begin(), size.end());
  for (const SymInt& extent : x.sym_sizes().slice(2)) {
    check.that(transposed || holds(extent.sym_gt(0)), "x", "must have a pixel, got shape ", x.sym_sizes());
    check.that(extent.maybe_as_int().value_or(0) <= kMaxExtent, "x", "must have sizes up to 2^30, got shape ",
               x.sym_sizes());
  }
  const bool channels_last = has_channels_last(x);
  const Tensor y = allocate_images(x, shape, x.scalar_type(), channels_last);
  if (!check.fake() && y.numel() > 0) run_resize(check, method, x, y, channels_last, transposed);
  return y;
}

Shape parse_size(const Check& check, c10::SymIntArrayRef size, i64 minimum) {
  check.that(size.size() == 1 || size.size() == 2, "size", "must be one integer or 2, got ", size.size());
  for (const SymInt& extent : size) check_extent(check, "size", extent, minimum);
  return {size.front(), size.back()};
}

Tensor interp2d(const Tensor& x, c10::SymIntArrayRef size, std::string_view mode, bool align_corners) {
  const Check check("interp2d", "x", x);
  check_images(check, "x", x);
  return resized(check, parse_method(check, mode, 2, align_corners), x, parse_size(check, size, 1));
}

Tensor resample1d(const Tensor& x, SymInt length, std::string_view mode) {
  const Check check("resample1d", "x", x);
  check_images(check, "x", x, 1);
  check_extent(check, "length", length, 1);
  return resized(check, parse_method(check, mode, 1, false), x, {length});
}

template <ResizeRule kRule>
Tensor upsample_2x(const Tensor& x) {
  const Check check(kRule == kNearest ? "upsample_nearest_2x" : "upsample_bilinear_2x", "x", x);
  check_images(check, "x", x);
  return resized(check, {kRule}, x, {x.sym_size(2) * 2, x.sym_size(3) * 2});
}

constexpr Method kHalves = {kArea, false, true};

Tensor downsample_avg_2x(const Tensor& x) {
  const Check check("downsample_avg_2x", "x", x);
  check_images(check, "x", x);
  check.that(x.sym_size(2).sym_ge(2) & x.sym_size(3).sym_ge(2), "x", "must be at least 2 by 2, got shape ",
             x.sym_sizes());
  return resized(check, kHalves, x, {x.sym_size(2) / 2, x.sym_size(3) / 2});
}

Tensor adaptive_avg_pool2d(const Tensor& x, c10::SymIntArrayRef size) {
  const Check check("adaptive_avg_pool2d", "x", x);
  check_images(check, "x", x);
  return resized(check, {kArea}, x, parse_size(check, size, 0));
}

// Any of the above, or its transpose, whose `size` is that of the image that was resized.
Tensor resize(const Tensor& x, c10::SymIntArrayRef size, std::string_view mode, bool align_corners, bool transposed) {
  const Check check("_resize", "x", x);
  check_images(check, "x", x);
  const Shape shape = parse_size(check, size, 0);
  if (mode != "halves") return resized(check, parse_method(check, mode, 2, align_corners), x, shape, transposed);
  for (int d = 0; d < 2; ++d) {
    check.that(transposed ? (shape[d] / 2).sym_eq(x.sym_size(2 + d)) : (x.sym_size(2 + d) / 2).sym_eq(shape[d]), "size",
               "must be half of that of x, or twice if transposed, got ", size, " for shape ", x.sym_sizes());
  }
  return resized(check, kHalves, x, shape, transposed);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  define(m, "interp2d(Tensor x, SymInt[2] size, str mode=\"bilinear\", bool align_corners=False) -> Tensor", interp2d);
  define(m, "resample1d(Tensor x, SymInt length, str mode=\"linear\") -> Tensor", resample1d);
  define(m, "upsample_nearest_2x(Tensor x) -> Tensor", upsample_2x<kNearest>);
  define(m, "upsample_bilinear_2x(Tensor x) -> Tensor", upsample_2x<kLinear>);
  define(m, "downsample_avg_2x(Tensor x) -> Tensor", downsample_avg_2x);
  define(m, "adaptive_avg_pool2d(Tensor x, SymInt[2] size) -> Tensor", adaptive_avg_pool2d);
  define(m, "_resize(Tensor x, SymInt[2] size, str mode, bool align_corners, bool transposed) -> Tensor", resize);
}

}  // namespace bt
