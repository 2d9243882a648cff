// upfirdn2d and filtered_lrelu. The derivatives of both are the same chain again, with its filters transposed.
#include <cmath>

#include "host/images.h"
#include "host/library.h"
#include "host/pointwise.h"
#include "ops/stylegan/bias_act_pointwise.h"
#include "ops/stylegan/fir_gpu.h"

namespace bt {
namespace {

// One upfirdn2d. Pairs are (x, y).
class Resampling {
 public:
  Resampling(const Check& check, const char* name, const OptionalTensor& f, at::IntArrayRef up, at::IntArrayRef down,
             at::IntArrayRef padding, bool flip_filter, double gain)
      : check_(check),
        name_(name),
        f_(given(f) ? *f : Tensor()),
        up_(factors("up", up)),
        down_(factors("down", down)),
        padding_(extents(check, "padding", padding, 4, -kMaxExtent)),
        correlates_(flip_filter),
        gain_(gain) {
    if (!f_.defined()) return;
    check.device(name, f_);
    check.that(f_.is_floating_point(), name, "must be floating, got ", f_.scalar_type());
    check.real_dtype(name, f_.scalar_type());
    check.that((f_.dim() == 1 || f_.dim() == 2) && holds(f_.sym_numel().sym_gt(0)), name,
               "must be [taps] or [y taps, x taps], got shape ", f_.sym_sizes());
  }

  Shape result(c10::SymIntArrayRef image) const {
    Shape shape(image.begin(), image.end());
    for (int d = 0; d < 2; ++d) {
      const SymInt padded = image[3 - d] * up_[d] + (padding_[2 * d] + padding_[2 * d + 1]);
      check_.that(taps(d).sym_le(padded), name_, "must fit in the padded size of ", padded, ", got ", taps(d), " taps");
      shape[3 - d] = (padded - taps(d)) / down_[d] + 1;
    }
    return shape;
  }

  FirFilter filter(bool transposed) const {
    const auto axis = [&](int d) {
      const i64 count = taps(d).expect_int(), before = padding_[2 * d];
      return transposed ? FirAxis{down_[d], up_[d], count, count - 1 - before}
                        : FirAxis{up_[d], down_[d], count, before};
    };
    const FirPass both = {axis(1), axis(0), real(gain_), correlates_ != transposed};
    if (!f_.defined() || f_.dim() == 2) return {{both}, 1, f_.defined()};
    constexpr FirAxis kSame = {1, 1, 1, 0};
    const FirPass rows = {kSame, both.x, both.gain, both.correlates},
                  columns = {both.y, kSame, real(1), both.correlates};
    // The pass along rows, whose reads are not aligned, goes where there are fewer of them.
    return both.y.up > both.y.down ? FirFilter{{rows, columns}, 2, true} : FirFilter{{columns, rows}, 2, true};
  }

  Tensor weights(const Tensor& x) const {
    return f_.defined() ? dense_images(check_, f_, false, arithmetic_type(x)) : f_;
  }

  // A launch for each pass. x and y are dense in one layout.
  void run_passes(const Tensor& x, const Tensor& y, bool channels_last, bool transposed) const {
    const FirFilter f = filter(transposed);
    const Tensor taps = weights(x);
    Tensor from = x;
    for (int i = 0; i < f.passes; ++i) {
      const bool rows_first = f.pass[1].y.up > f.pass[1].y.down;
      const Tensor to =
          i + 1 == f.passes
              ? y
              : allocate_images(x, {x.size(0), x.size(1), (rows_first ? x : y).size(2), (rows_first ? y : x).size(3)},
                                arithmetic_type(x), channels_last);
      const FirPassParams p = {describe_images(from, channels_last), describe_images(to, channels_last), f.pass[i],
                               f.weighted};
      if (check_.on_cpu()) {
        cpu::launch(cpu::fir_pass, p, from, taps, to);
      } else {
        gpu::launch<gpu::FirDirect>(gpu::pixel_blocks(p.to), p, from, taps, to);
      }
      from = to;
    }
  }

 private:
  Extents factors(const char* name, at::IntArrayRef values) const {
    const Extents found = extents(check_, name, values, 2, 1);
    for (const i64 factor : found) check_.that(factor <= 1024, name, "must be at most 1024, got ", factor);
    return found;
  }

  SymInt taps(int d) const { return f_.defined() ? f_.sym_size(d == 0 ? -1 : 0) : 1; }

  const Check& check_;
  const char* name_;
  const Tensor f_;
  const Extents up_, down_, padding_;
  const bool correlates_;
  const double gain_;
};

// Sets the largest tile that a GPU block has room for, if there is one that is worth a block.
bool choose_tile(FirParams& p) {
  p.tile_height = min<i64>(p.y.height, 64);
  p.tile_width = min<i64>(p.y.width, 64);
  while (!gpu::FirTiled::fits(p)) {
    if (p.tile_height * p.tile_width <= 16) return false;
    i64& longer = 2 * p.tile_height > p.tile_width ? p.tile_height : p.tile_width;
    longer = longer * 3 / 4;
  }
  return true;
}

struct ChainInputs {
  Tensor x, guide = {}, bias = {}, first = {}, guiding = {}, second = {};
};

// The tiled kernels, into a `y` of either layout. Returns false, with nothing written, if no tile fits a GPU.
bool run_chain(const Check& check, FirParams p, const ChainInputs& in, const Tensor& y) {
  p.y = describe_images(y, false);
  if (!check.on_cpu() && !choose_tile(p)) return false;
  const Tensor x = dense_images(check, in.x, false),
               guide = in.guide.defined() ? dense_images(check, in.guide, false) : x;
  const Tensor planes = y.is_contiguous() ? y : allocate(y);
  p.x = describe_images(x, false);
  p.guide = describe_images(guide, false);
  p.biased_channels = in.bias.defined() ? in.bias.size(0) : 0;
  if (check.on_cpu()) {
    cpu::launch(cpu::fir, p, x, guide, in.bias, in.first, in.guiding, in.second, planes);
  } else {
    const i64 blocks = p.y.planes * ceil_div(p.y.height, p.tile_height) * ceil_div(p.y.width, p.tile_width);
    gpu::launch<gpu::FirTiled>(blocks, p, x, guide, in.bias, in.first, in.guiding, in.second, planes);
  }
  if (!planes.is_same(y)) copy_into(check, y, planes);
  return true;
}

Tensor resample(const Check& check, const Resampling& r, const Tensor& x, c10::SymIntArrayRef shape, bool transposed) {
  const bool channels_last = has_channels_last(x);
  const Tensor y = allocate_images(x, shape, x.scalar_type(), channels_last);
  if (check.fake() || y.numel() == 0) return y;
  if (x.numel() == 0) return y.zero_();
  FirParams p = {};
  p.first = r.filter(transposed);
  // On a GPU, a tile of a small plane would leave most of its block idle.
  const bool direct = check.on_cpu() ? channels_last && x.size(1) >= 16
                                     : channels_last || y.size(2) * y.size(3) < gpu::FirTiled::kThreads;
  if (direct || !run_chain(check, p, {.x = x, .first = r.weights(x)}, y))
    r.run_passes(dense_images(check, x, channels_last), y, channels_last, transposed);
  return y;
}

Tensor upfirdn2d(const Tensor& x, const Tensor& f, at::IntArrayRef up, at::IntArrayRef down, at::IntArrayRef padding,
                 bool flip_filter, double gain) {
  const Check check("upfirdn2d", "x", x);
  check_images(check, "x", x);
  check.device("f", f);
  check.finite("gain", gain);
  const Resampling r(check, "f", f, up, down, padding, flip_filter, gain);
  return resample(check, r, x, r.result(x.sym_sizes()), false);
}

// The height and the width are those of the image that was resampled.
Tensor upfirdn2d_transposed(const Tensor& x, SymInt height, SymInt width, const Tensor& f, at::IntArrayRef up,
                            at::IntArrayRef down, at::IntArrayRef padding, bool flip_filter, double gain) {
  const Check check("_upfirdn2d_transposed", "x", x);
  check_images(check, "x", x);
  check_extent(check, "height", height, 0);
  check_extent(check, "width", width, 0);
  check.device("f", f);
  check.finite("gain", gain);
  const Resampling r(check, "f", f, up, down, padding, flip_filter, gain);
  const Shape shape = {x.sym_size(0), x.sym_size(1), height, width};
  check.shape("x", x, r.result(shape));
  return resample(check, r, x, shape, true);
}

class FilteredLrelu {
 public:
  FilteredLrelu(const Check& check, const Tensor& x, const OptionalTensor& fu, const OptionalTensor& fd,
                const OptionalTensor& bias, i64 up, i64 down, at::IntArrayRef padding, double gain, double slope,
                std::optional<double> clamp, bool flip_filter)
      : check_(check),
        x_(x),
        bias_(bias),
        up_(check, "fu", fu, {up}, {1}, padding, flip_filter, double(up) * double(up)),
        down_(check, "fd", fd, {1}, {down}, {0}, flip_filter, 1),
        act_{slope, gain, clamp.value_or(INFINITY)} {
    check_images(check, "x", x);
    check.floating("bias", bias, {x.sym_size(1)});
    check.finite("gain", gain);
    check.finite("slope", slope);
    check.that(act_.limit >= 0, "clamp", "must be at least 0, got ", act_.limit);
    between_ = up_.result(x.sym_sizes());
    result = down_.result(between_);
  }

  // The op itself, or with `v` its derivative at x applied to that, or that derivative's transpose, in v's dtype.
  Tensor run(const Tensor* v, bool transposed) const {
    const at::ScalarType dtype = (v ? *v : x_).scalar_type();
    const Tensor y = allocate_following(x_, transposed ? x_.sym_sizes() : c10::SymIntArrayRef(result), dtype, {&x_});
    if (check_.fake() || y.numel() == 0) return y;
    if (x_.numel() == 0) return y.zero_();
    const Resampling &first = transposed ? down_ : up_, &second = transposed ? up_ : down_;
    FirParams p = {};
    p.first = first.filter(transposed);
    p.second = second.filter(transposed);
    if (v) p.guiding = up_.filter(false);
    p.between = v ? kSlopeBetween : kLeakyBetween;
    p.slope = real(act_.alpha);
    p.gain = real(act_.gain);
    p.limit = real(act_.limit);
    const Tensor bias = given(bias_) ? dense_images(check_, *bias_, false, arithmetic_type(x_)) : Tensor();
    const Tensor before = first.weights(x_), after = second.weights(x_);
    if (run_chain(check_, p, {v ? *v : x_, v ? x_ : Tensor(), bias, before, transposed ? after : before, after}, y))
      return y;

    // Filters too wide for any tile go through global memory.
    const bool channels_last = has_channels_last(x_);
    const auto floats = [&](c10::SymIntArrayRef shape) {
      return allocate_images(x_, shape, at::kFloat, channels_last);
    };
    const Tensor biased = floats(x_.sym_sizes()), middle = floats(between_),
                 column = bias.defined() ? bias.view({-1, 1, 1}) : bias;
    pointwise<BiasAct>(check_, biased.sizes(), {biased},
                       {x_, bias.defined() ? PointwiseArg(column) : PointwiseArg(0.0)},
                       {{0.0, 1.0, INFINITY}, {kActLinear}});
    up_.run_passes(biased, middle, channels_last, false);
    const FunctorSettings settings = {{act_.alpha, act_.gain, act_.limit}, {kActLrelu, -1}};
    if (v) {
      const Tensor filtered_v = floats(between_);
      first.run_passes(dense_images(check_, *v, channels_last), filtered_v, channels_last, transposed);
      pointwise<BiasActBackward>(check_, middle.sizes(), {middle}, {filtered_v, middle}, settings);
    } else {
      pointwise<BiasAct>(check_, middle.sizes(), {middle}, {middle, PointwiseArg(0.0)}, settings);
    }
    second.run_passes(middle, y, channels_last, transposed);
    return y;
  }

  Shape result;

 private:
  const Check& check_;
  const Tensor& x_;
  const OptionalTensor& bias_;
  const Resampling up_, down_;
  const ActSettings<double> act_;
  Shape between_;
};

Tensor filtered_lrelu(const Tensor& x, const OptionalTensor& fu, const OptionalTensor& fd, const OptionalTensor& bias,
                      i64 up, i64 down, at::IntArrayRef padding, double gain, double slope, std::optional<double> clamp,
                      bool flip_filter) {
  const Check check("filtered_lrelu", "x", x);
  return FilteredLrelu(check, x, fu, fd, bias, up, down, padding, gain, slope, clamp, flip_filter).run(nullptr, false);
}

Tensor filtered_lrelu_derivative(const Tensor& v, bool transposed, const Tensor& x, const OptionalTensor& fu,
                                 const OptionalTensor& fd, const OptionalTensor& bias, i64 up, i64 down,
                                 at::IntArrayRef padding, double gain, double slope, std::optional<double> clamp,
                                 bool flip_filter) {
  const Check check("_filtered_lrelu_derivative", "x", x);
  const FilteredLrelu call(check, x, fu, fd, bias, up, down, padding, gain, slope, clamp, flip_filter);
  check.floating("v", v);
  check.shape("v", v, transposed ? c10::SymIntArrayRef(call.result) : x.sym_sizes());
  return call.run(&v, transposed);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  define(m,
         "upfirdn2d(Tensor x, Tensor f, int[2] up=1, int[2] down=1, int[4] padding=0, bool flip_filter=False, float "
         "gain=1.) -> Tensor",
         upfirdn2d);
  define(m,
         "_upfirdn2d_transposed(Tensor x, SymInt height, SymInt width, Tensor f, int[2] up, int[2] down, int[4] "
         "padding, bool flip_filter, float gain) -> Tensor",
         upfirdn2d_transposed);
  define(
      m,
      "filtered_lrelu(Tensor x, Tensor? fu=None, Tensor? fd=None, Tensor? bias=None, int up=1, int down=1, int[4] "
      "padding=0, float gain=1.4142135623730951, float slope=0.2, float? clamp=None, bool flip_filter=False) -> Tensor",
      filtered_lrelu);
  define(m,
         "_filtered_lrelu_derivative(Tensor v, bool transposed, Tensor x, Tensor? fu, Tensor? fd, Tensor? bias, int "
         "up, int down, int[4] padding, float gain, float slope, float? clamp, bool flip_filter) -> Tensor",
         filtered_lrelu_derivative);
}

}  // namespace bt
