// Ops that give each element a new place. Each is a view of its input and one of its result, for the pointwise engines.
#include <algorithm>

#include "host/images.h"
#include "host/library.h"
#include "host/pointwise.h"
#include "ops/image/layouts_pointwise.h"
#include "ops/image/rearrange.h"

namespace bt {
namespace {

// [N, C, rows, size, columns, size]
Tensor as_squares(const Tensor& t, i64 size) {
  return t.view({t.size(0), t.size(1), t.size(2) / size, size, t.size(3) / size, size});
}

// Windows [N rows columns, C, size, size], in that same order.
Tensor windows_as_squares(const Tensor& windows, const Tensor& image) {
  const i64 size = windows.size(3);
  return windows.view({image.size(0), image.size(2) / size, image.size(3) / size, image.size(1), size, size})
      .permute({0, 3, 1, 4, 2, 5});
}

// And a merged image.
Tensor merged_as_squares(const Tensor& t, bool channel_major) {
  const i64 n = t.size(0), c = t.size(1) / 4, h = t.size(2), w = t.size(3);
  return channel_major ? t.view({n, c, 2, 2, h, w}).permute({0, 1, 4, 2, 5, 3})
                       : t.view({n, 2, 2, c, h, w}).permute({0, 3, 4, 1, 5, 2});
}

// `to` is a view of a dense tensor.
void move_squares(const Check& check, const Tensor& to, const Tensor& from) {
  int order[6] = {0, 1, 2, 3, 4, 5};
  std::ranges::sort(order, {}, [&](int d) { return std::pair(to.size(d) == 1, to.stride(d)); });
  if (!check.on_cpu() || (to.size(order[0]) >= 32 && from.stride(order[0]) == 1)) return copy_into(check, to, from);
  RearrangeParams p = {{}, {}, int(to.element_size())};
  for (int i = 0; i < 6; ++i) {
    p.size[i] = to.size(order[i]);
    p.stride[i] = from.stride(order[i]);
  }
  cpu::launch(cpu::rearrange, p, from, to);
}

bool has_work(const Check& check, const Tensor& result) { return !check.fake() && result.numel() > 0; }

bool divides(i64 size, const SymInt& extent) { return holds((extent % size).sym_eq(0)); }

Tensor slice2d(const Tensor& x, SymInt top, SymInt left, SymInt height, SymInt width) {
  const Check check("slice2d", "x", x);
  check_images(check, "x", x);
  const auto check_axis = [&](const char* start_name, const SymInt& start, const char* name, const SymInt& length,
                              i64 d) {
    check.that(start.sym_ge(0) & start.sym_le(x.sym_size(d)), start_name, "must be from 0 to ", x.sym_size(d), ", got ",
               start);
    const SymInt room = x.sym_size(d) - start;
    check.that(length.sym_ge(0) & length.sym_le(room), name, "must be from 0 to ", room, ", got ", length);
  };
  check_axis("top", top, "height", height, 2);
  check_axis("left", left, "width", width, 3);
  const Tensor y = allocate_following(x, {x.sym_size(0), x.sym_size(1), height, width}, x.scalar_type(), {&x});
  if (has_work(check, y)) y.copy_(x.narrow_symint(2, top, height).narrow_symint(3, left, width));
  return y;
}

Tensor window_partition(const Tensor& x, i64 window) {
  const Check check("window_partition", "x", x);
  check_images(check, "x", x);
  extent(check, "window", window, 1);
  check.that(divides(window, x.sym_size(2)) && divides(window, x.sym_size(3)), "window",
             "must divide the height and the width of x ", x.sym_sizes(), ", got ", window);
  const SymInt count = x.sym_size(0) * (x.sym_size(2) / window) * (x.sym_size(3) / window);
  const Tensor windows = allocate_following(x, {count, x.sym_size(1), window, window}, x.scalar_type(), {&x});
  if (has_work(check, windows)) move_squares(check, windows_as_squares(windows, x), as_squares(x, window));
  return windows;
}

Tensor window_reverse(const Tensor& windows, i64 window, SymInt height, SymInt width) {
  const Check check("window_reverse", "windows", windows);
  check.rank("windows", windows, 4, "[windows, C, window, window]");
  extent(check, "window", window, 1);
  check.shape("windows", windows, {windows.sym_size(0), windows.sym_size(1), window, window});
  for (const auto& [name, size] : {std::pair{"height", &height}, {"width", &width}}) {
    check_extent(check, name, *size, 1);
    check.that(divides(window, *size), name, "must be a multiple of the window's ", window, ", got ", *size);
  }
  const SymInt each = (height / window) * (width / window);
  check.that((windows.sym_size(0) % each).sym_eq(0), "windows", "must hold ", each, " for each image, got shape ",
             windows.sym_sizes());
  const Tensor x = allocate_following(windows, {windows.sym_size(0) / each, windows.sym_size(1), height, width},
                                      windows.scalar_type(), {&windows});
  if (has_work(check, x)) move_squares(check, as_squares(x, window), windows_as_squares(windows, x));
  return x;
}

Tensor spatial_merge(const Tensor& x, bool channel_major) {
  const Check check("spatial_merge", "x", x);
  check_images(check, "x", x);
  check.that(divides(2, x.sym_size(2)) && divides(2, x.sym_size(3)), "x",
             "must have an even height and width, got shape ", x.sym_sizes());
  const Tensor y = allocate_following(x, {x.sym_size(0), x.sym_size(1) * 4, x.sym_size(2) / 2, x.sym_size(3) / 2},
                                      x.scalar_type(), {&x});
  if (has_work(check, y)) move_squares(check, merged_as_squares(y, channel_major), as_squares(x, 2));
  return y;
}

Tensor spatial_split(const Tensor& x, bool channel_major) {
  const Check check("_spatial_split", "x", x);
  check_images(check, "x", x);
  check.that(divides(4, x.sym_size(1)), "x", "must have channels in fours, got shape ", x.sym_sizes());
  const Tensor y = allocate_following(x, {x.sym_size(0), x.sym_size(1) / 4, x.sym_size(2) * 2, x.sym_size(3) * 2},
                                      x.scalar_type(), {&x});
  if (has_work(check, y)) move_squares(check, as_squares(y, 2), merged_as_squares(x, channel_major));
  return y;
}

Tensor sequence_as_images(const Tensor& sequence, const Tensor& like) {
  return sequence.view({like.size(0), like.size(2), like.size(3), like.size(1)}).permute({0, 3, 1, 2});
}

Tensor nchw_to_sequence(const Tensor& x) {
  const Check check("nchw_to_sequence", "x", x);
  check_images(check, "x", x);
  const Tensor y = allocate(x, {x.sym_size(0), x.sym_size(2) * x.sym_size(3), x.sym_size(1)});
  if (has_work(check, y)) copy_into(check, sequence_as_images(y, x), x);
  return y;
}

Tensor sequence_to_nchw(const Tensor& x, SymInt height, SymInt width) {
  const Check check("sequence_to_nchw", "x", x);
  check.rank("x", x, 3, "[N, H W, C]");
  check_extent(check, "height", height, 0);
  check_extent(check, "width", width, 0);
  check.shape("x", x, {x.sym_size(0), height * width, x.sym_size(2)});
  const Tensor y = allocate(x, {x.sym_size(0), x.sym_size(2), height, width});
  if (has_work(check, y)) copy_into(check, y, sequence_as_images(x, y));
  return y;
}

Tensor by_channel(const Tensor& t) { return t.view({t.size(0), 1, 1}); }

Tensor image_normalize(const Tensor& x, const Tensor& mean, const Tensor& std) {
  const Check check("image_normalize", "x", x);
  check_images(check, "x", x);
  for (const auto& [name, t] : {std::pair{"mean", &mean}, {"std", &std}}) {
    check.floating(name, *t);
    check.shape(name, *t, {x.sym_size(1)});
  }
  const Tensor y = allocate_following(x);
  if (has_work(check, y)) pointwise<NormalizeImage>(check, y.sizes(), {y}, {x, by_channel(mean), by_channel(std)});
  return y;
}

Tensor image_u8_to_nchw(const Tensor& images, const OptionalTensor& mean, const OptionalTensor& std,
                        std::optional<at::ScalarType> dtype) {
  const Check check("image_u8_to_nchw", "images", images, Check::NoActivations{});
  check.dtype("images", images, at::kByte);
  check.rank("images", images, 4, "[N, H, W, C]");
  const auto check_float = [&](const char* name, at::ScalarType type) {
    check.that(type == at::kFloat || type == at::kDouble || type == at::kHalf || type == at::kBFloat16, name,
               "must be float32, float16, bfloat16 or float64, got ", type);
    check.real_dtype(name, type);
  };
  check_float("dtype", dtype.value_or(at::kFloat));
  for (const auto& [name, t] : {std::pair{"mean", &mean}, {"std", &std}}) {
    if (!given(*t)) continue;
    check.device(name, **t);
    check_float(name, (*t)->scalar_type());
    check.shape(name, **t, {images.sym_size(3)});
  }
  const Tensor y = allocate(images, {images.sym_size(0), images.sym_size(3), images.sym_size(1), images.sym_size(2)},
                            dtype.value_or(at::kFloat));
  if (!has_work(check, y)) return y;
  const Tensor shift = given(mean) ? by_channel(*mean) : Tensor(), scale = given(std) ? by_channel(*std) : Tensor();
  pointwise<NormalizeBytes>(check, y.sizes(), {y},
                            {images.permute({0, 3, 1, 2}), given(mean) ? PointwiseArg(shift) : PointwiseArg(0.0),
                             given(std) ? PointwiseArg(scale) : PointwiseArg(1.0)});
  return y;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  define(m, "slice2d(Tensor x, SymInt top, SymInt left, SymInt height, SymInt width) -> Tensor", slice2d);
  define(m, "window_partition(Tensor x, int window) -> Tensor", window_partition);
  define(m, "window_reverse(Tensor windows, int window, SymInt height, SymInt width) -> Tensor", window_reverse);
  define(m, "spatial_merge(Tensor x, bool channel_major=False) -> Tensor", spatial_merge);
  define(m, "_spatial_split(Tensor x, bool channel_major) -> Tensor", spatial_split);
  define(m, "nchw_to_sequence(Tensor x) -> Tensor", nchw_to_sequence);
  define(m, "sequence_to_nchw(Tensor x, SymInt height, SymInt width) -> Tensor", sequence_to_nchw);
  define(m, "image_normalize(Tensor x, Tensor mean, Tensor std) -> Tensor", image_normalize);
  define(m, "image_u8_to_nchw(Tensor images, Tensor? mean=None, Tensor? std=None, ScalarType? dtype=None) -> Tensor",
         image_u8_to_nchw);
}

}  // namespace bt
