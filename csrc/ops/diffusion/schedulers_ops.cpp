// The schedulers' steps.
#include "host/images.h"
#include "host/library.h"
#include "host/reduction.h"
#include "ops/diffusion/schedulers_reduction.h"

namespace bt {
namespace {

class Step {
 public:
  Step(const char* op, const Tensor& x, const Tensor& eps) : check(op, "x", x), x_(x) {
    check.has_last_dim("x", x);
    like_x("eps", eps);
  }

  void like_x(const char* name, const Tensor& t) const {
    check.floating(name, t);
    check.shape(name, t, x_.sym_sizes());
  }

  // A schedule value of any floating dtype, for all samples or for each. `tail` is the shape of one.
  void schedule(const char* name, const Tensor& t, c10::SymIntArrayRef tail = {}) const {
    if (!by_value(t)) check.device(name, t);
    check.that(t.is_floating_point(), name, "must be floating, got ", t.scalar_type());
    check.real_dtype(name, t.scalar_type(), by_value(t));
    Shape shape(tail.begin(), tail.end());
    if (size_t(t.dim()) > tail.size()) shape.insert(shape.begin(), x_.sym_size(0));
    check.shape(name, t, shape);
  }

  static ReductionArg constant(const Tensor& t) {
    return by_value(t) ? ReductionArg(number_in(t).toDouble()) : ReductionArg(t);
  }

  // [B, all else], in the order in which x lies.
  Tensor slices(const Tensor& t) const {
    const i64 length = x_.numel() / x_.size(0);
    return dense_images(check, t, has_channels_last(x_)).as_strided({x_.size(0), length}, {length, 1});
  }

  bool has_work() const { return !check.fake() && x_.numel() > 0; }

  template <typename Functor>
  void run(ReductionArgs in, ReductionArgs slice_in, ReductionArgs out) const {
    run_reduction(check, reduction_kernels<Functor>(), in.begin()->tensor->sizes(),
                  {.in = in, .slice_in = slice_in, .out = out, .chunk = 4096});
  }

  const Check check;

 private:
  static bool by_value(const Tensor& t) { return t.defined() && t.dim() == 0 && t.is_cpu(); }

  const Tensor& x_;
};

Tensor ddim_step(const Tensor& x, const Tensor& eps, const Tensor& alpha_bar, const Tensor& alpha_bar_prev,
                 const OptionalTensor& sigma, const OptionalTensor& noise) {
  const Step step("ddim_step", x, eps);
  step.schedule("alpha_bar", alpha_bar);
  step.schedule("alpha_bar_prev", alpha_bar_prev);
  if (given(sigma)) step.schedule("sigma", *sigma);
  if (given(noise)) step.like_x("noise", *noise);
  step.check.that(given(sigma) || !given(noise), "sigma", "must be given with noise, got None");
  const Tensor y = allocate_following(x);
  if (!step.has_work()) return y;
  step.run<DdimStep>({step.slices(x), step.slices(eps), given(noise) ? step.slices(*noise) : Tensor()},
                     {Step::constant(alpha_bar), Step::constant(alpha_bar_prev),
                      given(sigma) ? Step::constant(*sigma) : ReductionArg()},
                     {step.slices(y)});
  return y;
}

Tensor euler_step(const Tensor& x, const Tensor& eps, const Tensor& sigma, const Tensor& sigma_next) {
  const Step step("euler_step", x, eps);
  step.schedule("sigma", sigma);
  step.schedule("sigma_next", sigma_next);
  const Tensor y = allocate_following(x);
  if (step.has_work())
    step.run<EulerStep>({step.slices(x), step.slices(eps)}, {Step::constant(sigma), Step::constant(sigma_next)},
                        {step.slices(y)});
  return y;
}

std::tuple<Tensor, Tensor> dpmpp_2m_step(const Tensor& x, const Tensor& eps, const Tensor& x0_prev, const Tensor& sigma,
                                         const Tensor& coefficients) {
  const Step step("dpmpp_2m_step", x, eps);
  step.like_x("x0_prev", x0_prev);
  step.schedule("sigma", sigma);
  step.schedule("coefficients", coefficients, {3});
  const Tensor y = allocate_following(x), x0 = allocate_following(x);
  if (!step.has_work()) return {y, x0};
  step.run<DpmStep>(
      {step.slices(x), step.slices(eps), step.slices(x0_prev)},
      {Step::constant(sigma), coefficients.select(-1, 0), coefficients.select(-1, 1), coefficients.select(-1, 2)},
      {step.slices(y), step.slices(x0)});
  return {y, x0};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  define(m,
         "ddim_step(Tensor x, Tensor eps, Tensor alpha_bar, Tensor alpha_bar_prev, Tensor? sigma=None, Tensor? "
         "noise=None) -> Tensor",
         ddim_step);
  define(m, "euler_step(Tensor x, Tensor eps, Tensor sigma, Tensor sigma_next) -> Tensor", euler_step);
  define(m,
         "dpmpp_2m_step(Tensor x, Tensor eps, Tensor x0_prev, Tensor sigma, Tensor coefficients) -> (Tensor, Tensor)",
         dpmpp_2m_step);
}

}  // namespace bt
