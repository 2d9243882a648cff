#include "host/layout.h"
#include "host/library.h"
#include "host/reduction.h"
#include "ops/audio/filtered_snake_gpu.h"
#include "ops/audio/snake_reduction.h"

namespace bt {
namespace {

// Returns what serves as beta.
const Tensor& check_snake(const Check& check, const Tensor& x, const Tensor& alpha, const OptionalTensor& beta) {
  check.rank("x", x, 3, "[N, C, L]");
  check.floating("alpha", alpha);
  check.shape("alpha", alpha, {x.sym_size(1)});
  check.floating("beta", beta, {x.sym_size(1)});
  return given(beta) ? *beta : alpha;
}

struct Gradients {
  Gradients(const Check& check, const Tensor& grad, const Tensor& input, const Tensor& of_alpha,
            const OptionalTensor& of_beta) {
    check.same_dtype_and_shape("grad", grad, input);
    x = allocate_following(input);
    alpha = allocate(of_alpha);
    beta = given(of_beta) ? allocate(*of_beta) : empty_placeholder(x);
    if (!check.fake() && input.numel() == 0) {
      alpha.zero_();
      beta.zero_();
    }
  }

  // From [2, channels, parts].
  void add_up(const Check& check, const Tensor& partials, bool across) const {
    sum_last_dim(check, partials[0], alpha, across);
    if (beta.numel() > 0) sum_last_dim(check, partials[1], beta, across);
  }

  std::tuple<Tensor, Tensor, Tensor> all() const { return {x, alpha, beta}; }

  Tensor x, alpha, beta;
};

Tensor snake(const Tensor& x, const Tensor& alpha, const OptionalTensor& beta) {
  const Check check("snake", "x", x);
  const Tensor& divisor = check_snake(check, x, alpha, beta);
  const Tensor y = allocate_following(x);
  if (check.fake() || y.numel() == 0) return y;
  const bool across = y.stride(2) != 1;
  run_reduction(
      check, reduction_kernels<Snake>(), x.sizes(),
      {.in = {x}, .slice_in = {alpha, divisor}, .out = {y}, .across = across, .chunk = chunk_length(check, across)});
  return y;
}

std::tuple<Tensor, Tensor, Tensor> snake_backward(const Tensor& grad, const Tensor& x, const Tensor& alpha,
                                                  const OptionalTensor& beta) {
  const Check check("_snake_backward", "x", x);
  const Tensor& divisor = check_snake(check, x, alpha, beta);
  const Gradients out(check, grad, x, alpha, beta);
  if (check.fake() || x.numel() == 0) return out.all();
  const Tensor partials = allocate(x, {2, x.size(0), x.size(1)}, arithmetic_type(x));
  run_chunked_sum(check, reduction_kernels<SnakeBackward>(), x.sizes(),
                  {.in = {grad, x},
                   .slice_in = {alpha, divisor},
                   .out = {out.x},
                   .result = {partials[0], given(beta) ? partials[1] : Tensor()},
                   .settings = {.mode = {!given(beta)}},
                   .across = out.x.stride(2) != 1});
  out.add_up(check, partials.mT(), true);
  return out.all();
}

void check_filter(const Check& check, const char* name, const Tensor& filter, int fewest) {
  check.floating(name, filter);
  const bool flat = filter.dim() == 1 ||
                    (filter.dim() == 3 && holds(filter.sym_size(0).sym_eq(1)) && holds(filter.sym_size(1).sym_eq(1)));
  check.that(flat, name, "must be [K] or [1, 1, K], got shape ", filter.sym_sizes());
  const SymInt taps = filter.sym_size(-1);
  check.that(holds(taps.sym_ge(fewest)) && holds(taps.sym_le(kMaxTaps)), name, "must have from ", fewest, " to ",
             kMaxTaps, " taps, got ", taps);
}

struct Filtered {
  Filtered(const Check& check, const Tensor& x, const Tensor& alpha, const OptionalTensor& beta, const Tensor& up,
           const Tensor& down)
      : check(check),
        x(x),
        alpha(alpha),
        beta(check_snake(check, x, alpha, beta)),
        up(up),
        down(down),
        tied(!given(beta)) {
    // BigVGAN pads too little for a shorter upsampling filter.
    check_filter(check, "up_filter", up, 4);
    check_filter(check, "down_filter", down, 1);
  }

  // Returns the partial sums, if there is a grad.
  Tensor run(const OptionalTensor& grad, const Tensor& out) const {
    const int up_taps = up.size(-1), down_taps = down.size(-1), reach = ceil_div(max(up_taps, down_taps), 4);
    const int tile = kFilteredSpan - 4 * reach;
    const FilteredParams p = {.batch = x.size(0),
                              .channels = x.size(1),
                              .length = x.size(2),
                              .tiles = ceil_div(x.size(2), tile),
                              .reach = reach,
                              .tile = tile,
                              .x = describe(x),
                              .grad = describe(grad),
                              .out = describe(out),
                              .alpha = describe(alpha),
                              .beta = describe(beta),
                              .up = {up_taps, 2 * reach - (up_taps - 2) / 2, up.stride(-1), dtype_of(up)},
                              .down = {down_taps, 2 * reach - (down_taps - 1) / 2, down.stride(-1), dtype_of(down)},
                              .tied = tied};
    const Tensor partials = grad ? allocate(x, {2, p.channels, p.batch * p.tiles}, arithmetic_type(x)) : Tensor();
    const i64 blocks = p.batch * p.channels * p.tiles;
    if (check.on_cpu()) {
      cpu::launch(cpu::filtered_snake, p, grad, x, alpha, beta, up, down, out, partials);
    } else if (grad) {
      gpu::launch<gpu::FilteredSnake<true>>(blocks, p, grad, x, alpha, beta, up, down, out, partials);
    } else {
      gpu::launch<gpu::FilteredSnake<false>>(blocks, p, grad, x, alpha, beta, up, down, out, partials);
    }
    return partials;
  }

  const Check& check;
  const Tensor &x, &alpha, &beta, &up, &down;
  bool tied;
};

Tensor filtered_snake(const Tensor& x, const Tensor& alpha, const OptionalTensor& beta, const Tensor& up_filter,
                      const Tensor& down_filter) {
  const Check check("filtered_snake", "x", x);
  const Filtered call(check, x, alpha, beta, up_filter, down_filter);
  const Tensor y = allocate_following(x);
  if (!check.fake() && y.numel() > 0) call.run(std::nullopt, y);
  return y;
}

std::tuple<Tensor, Tensor, Tensor> filtered_snake_backward(const Tensor& grad, const Tensor& x, const Tensor& alpha,
                                                           const OptionalTensor& beta, const Tensor& up_filter,
                                                           const Tensor& down_filter) {
  const Check check("_filtered_snake_backward", "x", x);
  const Filtered call(check, x, alpha, beta, up_filter, down_filter);
  const Gradients out(check, grad, x, alpha, beta);
  if (!check.fake() && x.numel() > 0) out.add_up(check, call.run(grad, out.x), false);
  return out.all();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  define(m, "snake(Tensor x, Tensor alpha, Tensor? beta=None) -> Tensor", snake);
  define(m, "_snake_backward(Tensor grad, Tensor x, Tensor alpha, Tensor? beta) -> (Tensor, Tensor, Tensor)",
         snake_backward);
  define(m, "filtered_snake(Tensor x, Tensor alpha, Tensor? beta, Tensor up_filter, Tensor down_filter) -> Tensor",
         filtered_snake);
  define(m,
         "_filtered_snake_backward(Tensor grad, Tensor x, Tensor alpha, Tensor? beta, Tensor up_filter, "
         "Tensor down_filter) -> (Tensor, Tensor, Tensor)",
         filtered_snake_backward);
}

}  // namespace bt
