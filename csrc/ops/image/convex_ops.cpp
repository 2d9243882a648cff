#include "cpu/threads.h"
#include "host/library.h"
#include "ops/image/convex_gpu.h"
#include "ops/image/sliding.h"

namespace bt {
namespace {

class ConvexCall {
 public:
  ConvexCall(const Check& check, const Tensor& x, const Tensor& weights, i64 factor, std::string_view mode)
      : sliding{{3, 3}, {1, 1}, {1, 1, 1, 1}, parse_border(check, mode)}, check_(check), x_(x), factor_(factor) {
    check_images(check, "x", x);
    check.that(factor >= 1 && factor <= 1 << 14, "factor", "must be from 1 to 16384, got ", factor);
    check.floating("weights", weights);
    check.shape("weights", weights, {x.sym_size(0), kNeighbours * factor * factor, x.sym_size(2), x.sym_size(3)});
    check.that(sliding.border != kReflect || holds(x.sym_size(2).sym_gt(1) & x.sym_size(3).sym_gt(1)), "x",
               "must be at least 2 by 2 to reflect, got shape ", x.sym_sizes());
  }

  Shape fine_shape() const {
    return {x_.sym_size(0), x_.sym_size(1), x_.sym_size(2) * factor_, x_.sym_size(3) * factor_};
  }

  ConvexParams params(const Tensor& weights) const {
    return {x_.size(0), x_.size(1), x_.size(2), x_.size(3), factor_, dtype_of(weights), dtype_of(x_)};
  }

  Tensor neighbours() const {
    const Tensor found =
        allocate(x_, {x_.size(0), x_.size(1), kNeighbours, x_.size(2), x_.size(3)}, arithmetic_type(x_));
    run_unfold(check_, sliding, x_, found, false);
    return found;
  }

  const Sliding sliding;

 private:
  const Check& check_;
  const Tensor& x_;
  const i64 factor_;
};

Tensor convex_upsample(const Tensor& x, const Tensor& weights, i64 factor, std::string_view mode) {
  const Check check("convex_upsample", "x", x);
  const ConvexCall call(check, x, weights, factor, mode);
  if (check.fake() || x.numel() == 0) return allocate_following(x, call.fine_shape(), x.scalar_type(), {&x});
  const Tensor fine = allocate(x, call.fine_shape()), neighbours = call.neighbours(),
               dense = dense_images(check, weights, false);
  const ConvexParams p = call.params(weights);
  const cpu::FlushSubnormals flush;
  if (check.on_cpu()) {
    cpu::launch(cpu::convex, p, neighbours, dense, fine);
  } else {
    gpu::launch<gpu::Convex>(gpu::convex_blocks(p, gpu::subpixel_parts(p)), p, neighbours, dense, fine);
  }
  return dense_images(check, fine, has_channels_last(x));
}

std::tuple<Tensor, Tensor> convex_backward(const Tensor& grad, const Tensor& x, const Tensor& weights, i64 factor,
                                           std::string_view mode) {
  const Check check("_convex_upsample_backward", "x", x);
  const ConvexCall call(check, x, weights, factor, mode);
  check.dtype("grad", grad, x.scalar_type());
  check.shape("grad", grad, call.fine_shape());
  const Tensor grad_x = allocate(x), grad_weights = allocate(weights);
  if (check.fake()) return {grad_x, grad_weights};
  if (x.numel() == 0) return {grad_x, grad_weights.zero_()};

  const Tensor neighbours = call.neighbours(), grad_neighbours = allocate(neighbours);
  const Tensor dense = dense_images(check, weights, false), fine = dense_images(check, grad, false);
  const ConvexParams p = call.params(weights);
  const cpu::FlushSubnormals flush;
  if (check.on_cpu()) {
    cpu::launch(cpu::convex_backward, p, neighbours, dense, fine, grad_neighbours, grad_weights);
  } else {
    using Sums = gpu::ConvexNeighboursGradient;
    gpu::launch<gpu::ConvexWeightsGradient>(gpu::convex_blocks(p, gpu::subpixel_parts(p)), p, neighbours, dense, fine,
                                            grad_weights);
    gpu::launch<Sums>(gpu::convex_blocks(p, ceil_div(p.channels, Sums::kChannels)), p, dense, fine, grad_neighbours);
  }
  run_fold(check, call.sliding, grad_neighbours, grad_x, false);
  return {grad_x, grad_weights};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  define(m, "convex_upsample(Tensor x, Tensor weights, int factor, str mode=\"zeros\") -> Tensor", convex_upsample);
  define(m,
         "_convex_upsample_backward(Tensor grad, Tensor x, Tensor weights, int factor, str mode) -> (Tensor, Tensor)",
         convex_backward);
}

}  // namespace bt
