// ATen's convolutions, with our choice of dtype and layout around them. On a CPU, 3 by 3 filters may take our Winograd
// kernel instead.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/mkldnn_convolution.h>
#include <c10/util/strides.h>

#include "host/basic_pointwise.h"
#include "host/layout.h"
#include "host/library.h"
#include "host/pointwise.h"
#include "host/settings.h"
#include "ops/conv/geometry.h"
#include "ops/conv/winograd.h"

namespace bt {
namespace {

// Some output channels, and the input channels that they read.
struct Part {
  i64 first, count, first_input, inputs, groups;
};

class Convolution {
 public:
  Convolution(const Check& check, const Tensor& x, const Tensor& weight, const OptionalTensor& scales, i64 axes,
              const Geometry::Given& geometry)
      : check_(check), x_(x), weight_(weight), scales_(scales), g_(checked(axes, geometry)) {}

  const Shape& shape() const { return g_.result; }

  Tensor forward(const OptionalTensor& bias) {
    check_.floating("bias", bias, {shape()[1]});
    const auto allocate_result = [&] { return allocate_images(x_, shape(), x_.scalar_type(), channels_last_); };
    if (check_.fake() || x_.size(0) == 0 || shape()[1] == 0) return allocate_result();
    const Tensor shift = given(bias) ? *bias : Tensor();
    if (x_.numel() == 0) {
      const Tensor y = allocate_result().zero_();
      return shift.defined() ? y.movedim(1, -1).copy_(shift).movedim(-1, 1) : y;
    }

    // A GPU rounds float32 operands to the activations' half type, as its matrix kernels do.
    const bool alike =
        weight_.scalar_type() == x_.scalar_type() && (!given(bias) || bias->scalar_type() == x_.scalar_type());
    choose_dtype(alike || !x_.is_cpu());
    if (suits_winograd()) return run_winograd(x_, bias, allocate_result(), false);
    const Tensor x = as_aten_operand(x_, channels_last_);
    Tensor y;
    for (const Part& part : parts()) {
      const OptionalTensor own_shift =
          shift.defined() ? outputs_of(shift, 0, part).to(dtype_).contiguous() : OptionalTensor();
      const Tensor sums =
          misses_onednn()
              ? at::mkldnn_convolution(x, weight_of(part), own_shift, g_.padding, g_.stride, g_.dilation, 1)
              : at::convolution(inputs_of(x, part), weight_of(part), own_shift, with_added_row(g_.stride, 1),
                                with_added_row(g_.padding, 0), with_added_row(g_.dilation, 1), g_.transposed,
                                with_added_row(g_.output_padding, 0), part.groups);
      if (is_whole(part)) return as_result(sums, x_.scalar_type(), channels_last_);
      if (!y.defined()) y = allocate_result();
      copy_into(check_, outputs_of(y, 1, part), without_added_row(sums));
    }
    return y;
  }

  std::tuple<Tensor, Tensor> backward(const Tensor& grad, bool wants_x, bool wants_weight) {
    check_.dtype("grad", grad, x_.scalar_type());
    check_.shape("grad", grad, shape());
    check_.that(!wants_weight || !given(scales_), "wants_weight", "must be False for an int8 weight, got True");
    if (check_.fake() || x_.numel() == 0 || grad.numel() == 0 || !(wants_x || wants_weight)) {
      const auto zeros = [&](const Tensor& t) { return check_.fake() ? t : t.zero_(); };
      return {wants_x ? zeros(allocate_following(x_)) : empty_placeholder(x_),
              wants_weight ? zeros(allocate(weight_)) : empty_placeholder(x_)};
    }

    // A float32 weight must not get a half gradient.
    choose_dtype(weight_.scalar_type() == x_.scalar_type() || (!x_.is_cpu() && !wants_weight));
    const bool by_winograd = wants_x && !scales_ && suits_winograd();
    const Tensor own = by_winograd ? run_winograd(grad, std::nullopt, allocate_following(x_), true) : Tensor();
    if (by_winograd && !wants_weight) return {own, empty_placeholder(x_)};
    wants_x &= !by_winograd;
    const Tensor x = as_aten_operand(x_, channels_last_), dense_grad = as_aten_operand(grad, channels_last_);
    // Only operands in oneDNN's own format make ATen take a backward there.
    const auto routed = [&](const Tensor& t) { return misses_onednn() ? as_aten_operand(t, false).to_mkldnn() : t; };
    Tensor grad_x, grad_weight;
    for (const Part& part : parts()) {
      Tensor share;
      std::tie(share, grad_weight, std::ignore) = at::convolution_backward(
          routed(outputs_of(dense_grad, 1, part)), routed(inputs_of(x, part)), weight_of(part), std::nullopt,
          with_added_row(g_.stride, 1), with_added_row(g_.padding, 0), with_added_row(g_.dilation, 1), g_.transposed,
          with_added_row(g_.output_padding, 0), part.groups, {wants_x, wants_weight, false});
      for (Tensor* t : {&share, &grad_weight}) {
        if (t->defined() && t->is_mkldnn()) *t = t->to_dense();
      }
      if (!grad_x.defined()) grad_x = is_whole(part) ? share : x.new_zeros(x.sizes());
      if (!is_whole(part)) inputs_of(grad_x, part).add_(share);
    }
    return {by_winograd ? own
            : wants_x   ? as_result(grad_x, x_.scalar_type(), channels_last_)
                        : empty_placeholder(x_),
            wants_weight ? as_result(grad_weight, weight_.scalar_type(), false) : empty_placeholder(x_)};
  }

 private:
  Geometry checked(i64 axes, const Geometry::Given& geometry) const {
    if (!scales_) {
      check_.floating("weight", weight_);
      return {check_, x_, weight_, axes, geometry};
    }
    check_.float32_or_half("x", x_.scalar_type());
    check_.dtype("weight", weight_, at::kChar);
    check_.floating("scales", *scales_);
    Geometry found(check_, x_, weight_, axes, geometry);
    check_.that(!found.transposed, "scales", "must be None for a transposed convolution, got a tensor");
    check_.shape("scales", *scales_, {weight_.sym_size(0)});
    return found;
  }

  // oneDNN declines an output padding as large as the stride.
  void choose_dtype(bool may_be_half) {
    bool native = x_.scalar_type() == at::kBFloat16 && cpu::aten_has_bfloat16();
    for (size_t d = 0; d < g_.stride.size(); ++d) native &= g_.output_padding[d] < g_.stride[d];
    dtype_ = may_be_half && (native || !x_.is_cpu()) ? x_.scalar_type() : arithmetic_type(x_);
  }

  // ATen judges a volume's size without its last axis, and unfolds one of up to that many rows itself, several times
  // more slowly than oneDNN convolves it.
  bool misses_onednn() const {
    constexpr i64 kMaxUnfolded = 20480;
    return check_.on_cpu() && dtype_ == at::kFloat && x_.dim() == 5 && x_.size(0) == 1 && !g_.transposed &&
           g_.groups == 1 && x_.numel() > kMaxUnfolded && x_.numel() / x_.size(4) <= kMaxUnfolded &&
           weight_.numel() > weight_.size(0) * weight_.size(1) && cpu::processor().isa != cpu::Isa::baseline &&
           cpu::aten_has_onednn();
  }

  // Its transforms outweigh what it saves where there are few channels, or few pixels for each filter.
  bool suits_winograd() const {
    bool fits = check_.on_cpu() && dtype_ == at::kFloat && x_.dim() == 4 && !g_.transposed && g_.groups == 1;
    for (int d = 0; fits && d < 2; ++d)
      fits = weight_.size(2 + d) == 3 && g_.stride[d] == 1 && g_.dilation[d] == 1 && g_.padding[d] <= 2;
    if (!fits) return false;
    const i64 channels = min(weight_.size(0), weight_.size(1)), pixels = x_.numel() / x_.size(1);
    return !use_aten(cpu::processor().isa == cpu::Isa::baseline || channels < 48 || pixels < 64 ||
                     min(x_.size(2), x_.size(3)) < 6);
  }

  // The gradient of x is a convolution too: the filters are reversed, and inputs and outputs change roles.
  Tensor run_winograd(const Tensor& from, const OptionalTensor& bias, Tensor to, bool backward) const {
    const Tensor filters = (backward ? weight_.transpose(0, 1) : weight_).flatten(2);
    const auto padding = [&](int d) { return backward ? 2 - g_.padding[d] : g_.padding[d]; };
    const WinogradParams p = {
        to.size(0),     from.size(1),      to.size(1),        to.size(2),     to.size(3),   {padding(0), padding(1)},
        describe(from), describe(filters), describe(scales_), describe(bias), describe(to), backward};
    cpu::launch(cpu::winograd, p, from, filters, scales_, bias, to);
    return to;
  }

  // On a CPU, a large int8 weight is expanded a part at a time.
  c10::SmallVector<Part, 1> parts() const {
    constexpr i64 kMaxExpanded = 1 << 21;
    const i64 outputs = shape()[1].expect_int(), each = outputs / g_.groups, unit = g_.groups > 1 ? each : 16;
    const i64 count = scales_ && x_.is_cpu() ? ceil_div(weight_.numel(), kMaxExpanded) : 1,
              step = round_up(ceil_div(outputs, count), unit);
    c10::SmallVector<Part, 1> found;
    for (i64 first = 0; first < outputs; first += step) {
      const i64 size = min(step, outputs - first), groups = ceil_div(size, each), inputs = x_.size(1) / g_.groups;
      found.push_back({first, size, first / each * inputs, groups * inputs, groups});
    }
    return found;
  }

  bool is_whole(const Part& part) const { return shape()[1] == part.count; }
  Tensor outputs_of(const Tensor& t, i64 dim, const Part& part) const {
    return is_whole(part) ? t : t.narrow(dim, part.first, part.count);
  }
  Tensor inputs_of(const Tensor& t, const Part& part) const {
    return part.inputs == t.size(1) ? t : t.narrow(1, part.first_input, part.inputs);
  }

  Tensor weight_of(const Part& part) const {
    // ATen takes its layout from either operand.
    if (!scales_)
      return as_aten_operand(weight_,
                             channels_last_ && (has_channels_last(weight_) || weight_.scalar_type() != dtype_));
    const Tensor codes = outputs_of(weight_, 0, part), values = allocate(x_, codes.sym_sizes(), dtype_);
    std::vector<int64_t> column(codes.dim(), 1);
    column[0] = part.count;
    pointwise<Multiply>(check_, values.sizes(), {values}, {codes, outputs_of(*scales_, 0, part).view(column)});
    return as_aten_operand(values, false);
  }

  // A signal goes as an image of one row: ATen would make it contiguous first.
  Tensor as_aten_operand(const Tensor& t, bool channels_last) const {
    const Tensor dense = dense_images(check_, t, channels_last, dtype_);
    if (t.dim() == 3) return dense.unsqueeze(2);
    // ATen's backward refuses a channels-last weight whose stride along a size of 1 is not the usual one.
    return channels_last ? dense.as_strided_symint(dense.sym_sizes(), channels_last_strides(dense.sym_sizes())) : dense;
  }
  Tensor without_added_row(const Tensor& t) const { return x_.dim() == 3 ? t.squeeze(2) : t; }
  Extents with_added_row(Extents values, i64 neutral) const {
    if (values.size() == 1) values.insert(values.begin(), neutral);
    return values;
  }

  // With exactly the strides that the fake kernel gives, along sizes of 1 too.
  Tensor as_result(const Tensor& t, at::ScalarType dtype, bool channels_last) const {
    const Tensor dense = dense_images(check_, without_added_row(t), channels_last, dtype);
    return channels_last ? dense.as_strided_symint(dense.sym_sizes(), channels_last_strides(dense.sym_sizes()))
                         : dense.as_strided(dense.sizes(), c10::contiguous_strides(dense.sizes()));
  }

  // So that no result is a view in autograd's eyes, and the dtype stays the chosen one.
  const at::AutoDispatchBelowADInplaceOrView untracked_;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast_{c10::autocast_dispatch_keyset};

  const Check& check_;
  const Tensor &x_, &weight_;
  const OptionalTensor scales_;
  const Geometry g_;
  const bool channels_last_ = has_channels_last(x_);
  at::ScalarType dtype_ = at::kFloat;  // that ATen computes in
};

template <int kAxes>
Tensor conv(const Tensor& x, const Tensor& weight, const OptionalTensor& bias, at::IntArrayRef stride,
            at::IntArrayRef padding, at::IntArrayRef dilation, i64 groups) {
  const Check check(kAxes == 1 ? "conv1d" : kAxes == 2 ? "conv2d" : "conv3d", "x", x);
  return Convolution(check, x, weight, std::nullopt, kAxes, {stride, padding, dilation, groups}).forward(bias);
}

template <int kAxes>
Tensor conv_int8w(const Tensor& x, const Tensor& weight, const Tensor& scales, const OptionalTensor& bias,
                  at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef dilation, i64 groups) {
  const Check check(kAxes == 1 ? "conv1d_int8w" : kAxes == 2 ? "conv2d_int8w" : "conv3d_int8w", "x", x);
  return Convolution(check, x, weight, scales, kAxes, {stride, padding, dilation, groups}).forward(bias);
}

template <int kAxes>
Tensor conv_transpose(const Tensor& x, const Tensor& weight, const OptionalTensor& bias, at::IntArrayRef stride,
                      at::IntArrayRef padding, at::IntArrayRef output_padding, i64 groups, at::IntArrayRef dilation) {
  const Check check(kAxes == 1 ? "conv_transpose1d" : "conv_transpose2d", "x", x);
  return Convolution(check, x, weight, std::nullopt, kAxes, {stride, padding, dilation, groups, output_padding})
      .forward(bias);
}

// Of any of those. An output padding marks a transposed one.
std::tuple<Tensor, Tensor> conv_backward(const Tensor& grad, const Tensor& x, const Tensor& weight,
                                         const OptionalTensor& scales, at::IntArrayRef stride, at::IntArrayRef padding,
                                         at::IntArrayRef dilation, i64 groups, at::IntArrayRef output_padding,
                                         bool wants_x, bool wants_weight) {
  const Check check("_conv_backward", "x", x);
  check.that(x.dim() >= 3 && x.dim() <= 5, "x", "must have one to three axes after [N, C], got shape ", x.sym_sizes());
  Geometry::Given geometry = {stride, padding, dilation, groups};
  if (!output_padding.empty()) geometry.output_padding = output_padding;
  return Convolution(check, x, weight, given(scales) ? scales : std::nullopt, x.dim() - 2, geometry)
      .backward(grad, wants_x, wants_weight);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  define(m,
         "conv1d(Tensor x, Tensor weight, Tensor? bias=None, int[1] stride=1, int[1] padding=0, int[1] dilation=1, int "
         "groups=1) -> Tensor",
         conv<1>);
  define(m,
         "conv2d(Tensor x, Tensor weight, Tensor? bias=None, int[2] stride=1, int[2] padding=0, int[2] dilation=1, int "
         "groups=1) -> Tensor",
         conv<2>);
  define(m,
         "conv3d(Tensor x, Tensor weight, Tensor? bias=None, int[3] stride=1, int[3] padding=0, int[3] dilation=1, int "
         "groups=1) -> Tensor",
         conv<3>);
  define(m,
         "conv1d_int8w(Tensor x, Tensor weight, Tensor scales, Tensor? bias=None, int[1] stride=1, int[1] padding=0, "
         "int[1] dilation=1, int groups=1) -> Tensor",
         conv_int8w<1>);
  define(m,
         "conv2d_int8w(Tensor x, Tensor weight, Tensor scales, Tensor? bias=None, int[2] stride=1, int[2] padding=0, "
         "int[2] dilation=1, int groups=1) -> Tensor",
         conv_int8w<2>);
  define(m,
         "conv3d_int8w(Tensor x, Tensor weight, Tensor scales, Tensor? bias=None, int[3] stride=1, int[3] padding=0, "
         "int[3] dilation=1, int groups=1) -> Tensor",
         conv_int8w<3>);
  define(m,
         "conv_transpose1d(Tensor x, Tensor weight, Tensor? bias=None, int[1] stride=1, int[1] padding=0, int[1] "
         "output_padding=0, int groups=1, int[1] dilation=1) -> Tensor",
         conv_transpose<1>);
  define(m,
         "conv_transpose2d(Tensor x, Tensor weight, Tensor? bias=None, int[2] stride=1, int[2] padding=0, int[2] "
         "output_padding=0, int groups=1, int[2] dilation=1) -> Tensor",
         conv_transpose<2>);
  define(m,
         "_conv_backward(Tensor grad, Tensor x, Tensor weight, Tensor? scales, int[] stride, int[] padding, int[] "
         "dilation, int groups, int[] output_padding, bool wants_x, bool wants_weight) -> (Tensor, Tensor)",
         conv_backward);
}

}  // namespace bt
