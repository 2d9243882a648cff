#include <limits>

#include "host/library.h"
#include "host/pointwise.h"
#include "ops/pointwise/activation_ops.h"
#include "ops/recurrent/scan_launch.h"
#include "ops/recurrent/scan_pointwise.h"

namespace bt {
namespace {

// What the scans, their updates and their backward have in common. Mamba's channels are one head for each group.
struct StateSpaceCall {
  const Check check;
  const ScanKind kind;
  const Tensor &x, &dt, &a, &b, &c;
  const OptionalTensor &d, &seq_idx;

  bool has_heads() const { return kind == kPerHead; }

  void check_all() const {
    check.rank("x", x, has_heads() ? 4 : 3, has_heads() ? "[B, L, H, P]" : "[B, L, C]");
    const SymInt batch = x.sym_size(0), length = x.sym_size(1), count = x.sym_size(2);
    check.floating("dt", dt, {batch, length, count});
    check.floating("B", b);
    check.rank("B", b, 4, "[B, L, G, N]");
    const SymInt groups = b.sym_size(2), size = b.sym_size(3);
    check.shape("B", b, {batch, length, groups, size});
    check.that(holds(groups.sym_gt(0)) && holds((count % groups).sym_eq(0)), "B",
               "must have a number of groups that divides x's ", count, has_heads() ? " heads" : " channels",
               ", got shape ", b.sym_sizes());
    check.that(size.sym_gt(0), "B", "must have at least one feature, got shape ", b.sym_sizes());
    if (check.target() == Target::gpu)
      check.that(b.size(3) <= kMaxScanSizeOnGpu, "B", "must have at most ", kMaxScanSizeOnGpu,
                 " features on a GPU, got ", size);
    check.floating("C", c, b.sym_sizes());
    check.floating("A", a, has_heads() ? Shape{count} : Shape{count, size});
    check.floating("D", d, has_heads() && given(d) && d->dim() == 2 ? Shape{count, x.sym_size(3)} : Shape{count});
    if (!given(seq_idx)) return;
    check.indices("seq_idx", *seq_idx);
    check.shape("seq_idx", *seq_idx, {batch, length});
  }

  Shape state_shape() const {
    if (has_heads()) return {x.sym_size(0), x.sym_size(2), x.sym_size(3), b.sym_size(3)};
    return {x.sym_size(0), x.sym_size(2), b.sym_size(3)};
  }

  // Of a tensor whose dimension `dim` counts the channels.
  Tensor by_head(const Tensor& t, i64 dim) const {
    return has_heads() ? t : t.unflatten(dim, {b.size(2), t.size(dim) / b.size(2)});
  }
  OptionalTensor by_head(const OptionalTensor& t, i64 dim) const {
    return given(t) ? OptionalTensor(by_head(*t, dim)) : std::nullopt;
  }

  ScanCall scan(const Tensor& steps, const OptionalTensor& initial) const {
    ScanCall call = {kind, by_head(x, 2), by_head(steps, 2),   by_head(a, 0), b,
                     c,    by_head(d, 0), by_head(initial, 1), seq_idx};
    if (!has_heads()) return call;
    call.dt = steps.unsqueeze(3);
    call.rates = a.unsqueeze(1).unsqueeze(2);
    if (given(d) && d->dim() == 1) call.skip = d->unsqueeze(1);
    return call;
  }
};

// What lies before and after the recurrence.
struct StepsAndGate {
  const OptionalTensor &z, &dt_bias;
  const bool dt_softplus;
  const std::optional<double> dt_min, dt_max;

  void check_all(const StateSpaceCall& call) const {
    call.check.floating("z", z, call.x.sym_sizes());
    call.check.floating("dt_bias", dt_bias, {call.x.sym_size(2)});
    if (dt_min) call.check.finite("dt_min", *dt_min);
    if (dt_max) call.check.at_least("dt_max", *dt_max, dt_min.value_or(std::numeric_limits<double>::lowest()));
  }

  void run(const StateSpaceCall& call, const OptionalTensor& initial, const Tensor& y, const Tensor& state) const {
    constexpr double kNoBound = std::numeric_limits<double>::infinity();
    Tensor steps = call.dt;
    if (given(dt_bias) || dt_softplus || dt_min || dt_max) {
      steps = allocate(call.dt, call.dt.sym_sizes(), arithmetic_type(call.x));
      const PointwiseArg bias = given(dt_bias) ? PointwiseArg(*dt_bias) : PointwiseArg(at::Scalar(0.0));
      pointwise<TimeStep>(call.check, steps.sizes(), {steps}, {call.dt, bias},
                          {.scalar = {dt_min.value_or(-kNoBound), dt_max.value_or(kNoBound)}, .mode = {dt_softplus}});
    }
    run_scan(call.check, call.scan(steps, initial), call.by_head(y, 2), call.by_head(state, 1));
    if (given(z)) gate_by_silu(call.check, *z, y);
  }
};

template <ScanKind kKind>
std::tuple<Tensor, Tensor> state_space_scan(const Tensor& x, const Tensor& dt, const Tensor& a, const Tensor& b,
                                            const Tensor& c, const OptionalTensor& d, const OptionalTensor& z,
                                            const OptionalTensor& dt_bias, bool dt_softplus,
                                            std::optional<double> dt_min, std::optional<double> dt_max,
                                            const OptionalTensor& initial_state, const OptionalTensor& seq_idx) {
  const StateSpaceCall call = {
      {kKind == kPerHead ? "ssd_scan" : "selective_scan", "x", x}, kKind, x, dt, a, b, c, d, seq_idx};
  const StepsAndGate around = {z, dt_bias, dt_softplus, dt_min, dt_max};
  call.check_all();
  around.check_all(call);
  call.check.floating("initial_state", initial_state, call.state_shape());
  const Tensor y = allocate(x), state = allocate(x, call.state_shape(), arithmetic_type(x));
  if (!call.check.fake()) around.run(call, initial_state, y, state);
  return {y, state};
}

template <ScanKind kKind>
Tensor state_space_step(const Tensor& x, const Tensor& dt, const Tensor& a, const Tensor& b, const Tensor& c,
                        const Tensor& state, const OptionalTensor& d, const OptionalTensor& z,
                        const OptionalTensor& dt_bias, bool dt_softplus, std::optional<double> dt_min,
                        std::optional<double> dt_max) {
  const OptionalTensor no_numbers;
  const StateSpaceCall call = {
      {kKind == kPerHead ? "ssd_scan_step" : "selective_scan_step", "x", x}, kKind, x, dt, a, b, c, d, no_numbers};
  const StepsAndGate around = {z, dt_bias, dt_softplus, dt_min, dt_max};
  call.check_all();
  around.check_all(call);
  call.check.floating("state", state, call.state_shape());
  call.check.writable("state", state);
  const std::pair<const char*, OptionalTensor> inputs[] = {{"x", x}, {"dt", dt}, {"A", a}, {"B", b},
                                                           {"C", c}, {"D", d},   {"z", z}, {"dt_bias", dt_bias}};
  for (const auto& [name, input] : inputs) {
    if (given(input)) call.check.no_overlap("state", state, name, *input);
  }
  const Tensor y = allocate(x);
  if (!call.check.fake()) around.run(call, state, y, state);
  return y;
}

// Of the recurrence alone, in the arithmetic type. The rank of x says which scan it was.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> state_space_backward(
    const Tensor& grad, const OptionalTensor& grad_state, const Tensor& x, const Tensor& dt, const Tensor& a,
    const Tensor& b, const Tensor& c, const OptionalTensor& d, const OptionalTensor& initial_state,
    const OptionalTensor& seq_idx) {
  const StateSpaceCall call = {
      {"_scan_backward", "x", x}, x.dim() == 4 ? kPerHead : kPerState, x, dt, a, b, c, d, seq_idx};
  call.check_all();
  call.check.floating("initial_state", initial_state, call.state_shape());
  call.check.floating("grad", grad, x.sym_sizes());
  call.check.floating("grad_state", grad_state, call.state_shape());
  ScanCallGradients found;
  if (!call.check.fake())
    found =
        run_scan_backward(call.check, call.scan(dt, initial_state), call.by_head(grad, 2), call.by_head(grad_state, 1));
  const auto like = [&](const Tensor& gradient, const OptionalTensor& t) {
    if (!given(t)) return allocate(x, {0}, arithmetic_type(x));
    return gradient.defined() ? gradient.view(t->sizes()) : allocate(x, t->sym_sizes(), arithmetic_type(x));
  };
  return {like(found.x, x), like(found.dt, dt), like(found.rates, a),
          like(found.b, b), like(found.c, c),   like(found.initial, initial_state)};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  const std::string operands = "(Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C, ";
  const std::string options =
      "Tensor? D=None, Tensor? z=None, Tensor? dt_bias=None, bool dt_softplus=False, float? dt_min=None, float? "
      "dt_max=None";
  const std::string scan =
      operands + options + ", Tensor? initial_state=None, Tensor? seq_idx=None) -> (Tensor, Tensor)";
  const std::string step = operands + "Tensor(a!) state, " + options + ") -> Tensor";
  define(m, ("selective_scan" + scan).c_str(), state_space_scan<kPerState>);
  define(m, ("selective_scan_step" + step).c_str(), state_space_step<kPerState>);
  define(m, ("ssd_scan" + scan).c_str(), state_space_scan<kPerHead>);
  define(m, ("ssd_scan_step" + step).c_str(), state_space_step<kPerHead>);
  define(
      m,
      "_scan_backward(Tensor grad, Tensor? grad_state, Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C, Tensor? D, "
      "Tensor? initial_state, Tensor? seq_idx) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
      state_space_backward);
}

}  // namespace bt
