#include <algorithm>
#include <cmath>

#include "host/library.h"
#include "host/overlap.h"
#include "ops/optim/steps_gpu.h"

namespace bt {
namespace {

// The places of the first two among a step's lists. The lists of its states follow.
constexpr size_t kParams = 0, kGrads = 1;

struct List {
  const char* name;
  at::TensorList tensors;
};

// A checked setting, and its tensor if that is read on the device.
struct CheckedSetting {
  Setting setting = {};
  Tensor tensor;
};

// A value that the host can read must be in [low, high).
CheckedSetting check_setting(const Check& check, const char* name, const Tensor& t, double low,
                             double high = INFINITY) {
  const bool by_value = t.defined() && t.dim() == 0 && t.is_cpu();
  if (!by_value) check.device(name, t);
  check.that(t.dim() <= 1 && holds(t.sym_numel().sym_eq(1)), name, "must be one number, got shape ", t.sym_sizes());
  check.real_dtype(name, t.scalar_type(), by_value);
  if (check.fake()) return {};
  if (!by_value && !check.on_cpu()) return {{{}, {}, element_type(t.scalar_type())}, t};
  const double value = number_in(t).toDouble();
  if (high == INFINITY) check.at_least(name, value, low);
  check.that(value >= low && value < high, name, "must be at least ", low, " and below ", high, ", got ", value);
  return {{real(value), real(1 - value), kAbsent}, {}};
}

// Tensors are compared in full only if their ranges of bytes in one storage intersect.
void check_no_overlap(const Check& check, std::initializer_list<List> lists) {
  struct ByteRange {
    const void* storage;
    i64 begin, end;
    const char* name;
    const Tensor* tensor;
    bool written;
  };
  std::vector<ByteRange> all;
  for (const List& list : lists) {
    for (const Tensor& t : list.tensors) {
      i64 last = t.storage_offset();
      for (i64 d = 0; d < t.dim(); ++d) last += (t.size(d) - 1) * t.stride(d);
      const i64 size = t.element_size();
      all.push_back({t.storage().unsafeGetStorageImpl(), t.storage_offset() * size, (last + 1) * size, list.name, &t,
                     std::string_view(list.name) != "grads"});
      if (all.back().written) check.writable(list.name, t);
    }
  }
  std::ranges::stable_sort(all, {}, [](const ByteRange& s) { return std::pair(uintptr_t(s.storage), s.begin); });
  for (auto a = all.begin(); a != all.end(); ++a) {
    for (auto b = a + 1; b != all.end() && b->storage == a->storage && b->begin < a->end; ++b) {
      const ByteRange &written = a->written ? *a : *b, &other = a->written ? *b : *a;
      if (written.written)
        check.no_overlap(written.name, *written.tensor, written.name == other.name ? "another of them" : other.name,
                         *other.tensor);
    }
  }
}

// One parameter with its gradient and states, all dense and with the same strides. Those that were not are copies.
struct DenseTensors {
  Tensor param, grad, first_moment, second_moment;

  DenseTensors(std::initializer_list<List> lists, size_t index) {
    const Tensor& original = lists.begin()[kParams].tensors[index];
    param = original.is_non_overlapping_and_dense() ? original : original.contiguous();
    for (size_t k = kGrads; k < lists.size(); ++k) {
      if (lists.begin()[k].tensors.empty()) continue;
      const Tensor& t = lists.begin()[k].tensors[index];
      bool alike = true;
      for (i64 d = 0; d < t.dim(); ++d) alike &= t.size(d) == 1 || t.stride(d) == param.stride(d);
      this->*kInListOrder[k] = alike ? t : t.new_empty_strided(t.sizes(), param.strides()).copy_(t);
    }
  }

  Parameter describe(const Setting& step) const {
    const auto flat = [](const Tensor& t) {
      return t.defined() ? Operand{{}, 1, dtype_of(t), misalignment(t) == 0} : Operand{};
    };
    return {param.numel(), flat(param), flat(grad), flat(first_moment), flat(second_moment), step};
  }

  static constexpr Tensor DenseTensors::* kInListOrder[] = {&DenseTensors::param, &DenseTensors::grad,
                                                            &DenseTensors::first_moment, &DenseTensors::second_moment};
};

// SGD's momentum is beta1.
struct Hyperparameters {
  CheckedSetting lr, beta1, beta2 = {};
};

void launch_on_gpu(const UpdateRule& rule, const Hyperparameters& hyper, const std::vector<DenseTensors>& dense,
                   const std::vector<CheckedSetting>& steps) {
  // The kernel's buffers: the hyperparameters, and then each parameter's tensors and its step count.
  constexpr int kSharedBuffers = 3, kBuffersEach = 5;
  for (size_t first = 0; first < dense.size(); first += gpu::kParametersPerLaunch) {
    gpu::UpdateParams p = {rule, {}, {}};
    const Tensor* tensors[kSharedBuffers + kBuffersEach * gpu::kParametersPerLaunch] = {
        present(hyper.lr.tensor), present(hyper.beta1.tensor), present(hyper.beta2.tensor)};
    const Tensor** next = tensors + kSharedBuffers;
    i64 blocks = 0;
    for (size_t m = 0; m < gpu::kParametersPerLaunch; ++m) {
      if (const size_t i = first + m; i < dense.size()) {
        p.parameter[m] = dense[i].describe(steps[i].setting);
        for (const auto field : DenseTensors::kInListOrder) *next++ = present(dense[i].*field);
        *next++ = present(steps[i].tensor);
        blocks += gpu::OptimizerStep::blocks(p.parameter[m].count);
      }
      p.end[m] = blocks;
    }
    if (blocks > 0) gpu::submit({gpu::Listed<gpu::OptimizerStep>::kernel, blocks, &p, tensors});
  }
}

// The lists are the parameters, the gradients and the states.
void step(const char* op, const Check& check, UpdateRule rule, const Hyperparameters& hyper,
          std::initializer_list<List> lists, at::TensorList step_counts) {
  const at::TensorList params = lists.begin()->tensors;
  const auto check_length = [&](const char* name, size_t size) {
    check.that(size == params.size(), name, "must have a tensor for each of the ", params.size(), " params, got ",
               size);
  };
  for (const List& list : lists) {
    if (!list.tensors.empty() || std::string_view(list.name) != "velocities")
      check_length(list.name, list.tensors.size());
  }
  if (rule.adam) check_length("steps", step_counts.size());
  std::vector<CheckedSetting> steps(params.size());
  for (size_t i = 0; i < params.size(); ++i) {
    check.device("params", params[i]);
    const Check own(op, "params", params[i]);
    for (const List& list : lists) {
      if (list.tensors.empty()) continue;
      own.floating(list.name, list.tensors[i]);
      own.shape(list.name, list.tensors[i], params[i].sym_sizes());
    }
    if (rule.adam) steps[i] = check_setting(check, "steps", step_counts[i], 1);
  }
  if (check.fake()) return;
  check_no_overlap(check, lists);

  rule.lr = hyper.lr.setting;
  rule.beta1 = hyper.beta1.setting;
  rule.beta2 = hyper.beta2.setting;
  std::vector<DenseTensors> dense;
  for (size_t i = 0; i < params.size(); ++i) dense.emplace_back(lists, i);
  if (check.on_cpu()) {
    std::vector<Parameter> parameters;
    std::vector<void*> data;
    for (size_t i = 0; i < params.size(); ++i) {
      parameters.push_back(dense[i].describe(steps[i].setting));
      for (int k = 0; k < 4; ++k) {
        const Tensor* t = present(dense[i].*DenseTensors::kInListOrder[k]);
        data.push_back(k == kGrads ? const_cast<void*>(cpu::address<const void>(t)) : cpu::address<void>(t));
      }
    }
    cpu::optimizer_step.run(rule, parameters.size(), parameters.data(), data.data());
  } else {
    launch_on_gpu(rule, hyper, dense, steps);
  }
  for (size_t k = 0; k < lists.size(); ++k) {
    const at::TensorList given = lists.begin()[k].tensors;
    for (size_t i = 0; k != kGrads && i < given.size(); ++i) {
      if (!given[i].is_same(dense[i].*DenseTensors::kInListOrder[k]))
        given[i].copy_(dense[i].*DenseTensors::kInListOrder[k]);
    }
  }
}

Check check_of(const char* op, at::TensorList params, const Tensor& lr) {
  return params.empty() ? Check(op, "lr", lr, Check::NoActivations{}) : Check(op, "params", params[0]);
}

void sgd_step(at::TensorList params, at::TensorList grads, at::TensorList velocities, const Tensor& lr,
              const Tensor& momentum, double weight_decay, bool nesterov, bool maximize) {
  const Check check = check_of("sgd_step", params, lr);
  const Hyperparameters hyper = {check_setting(check, "lr", lr, 0), check_setting(check, "momentum", momentum, 0)};
  check.at_least("weight_decay", weight_decay, 0);
  const double known = hyper.beta1.setting.value.value;
  check.that(known == 0 || params.empty() || !velocities.empty(), "momentum",
             "must be 0 when there are no velocities, got ", known);
  UpdateRule rule = {};
  rule.weight_decay = real(weight_decay);
  rule.nesterov = nesterov;
  rule.maximize = maximize;
  step("sgd_step", check, rule, hyper, {{"params", params}, {"grads", grads}, {"velocities", velocities}}, {});
}

void adam_step(at::TensorList params, at::TensorList grads, at::TensorList exp_avgs, at::TensorList exp_avg_sqs,
               at::TensorList steps, const Tensor& lr, const Tensor& beta1, const Tensor& beta2, double eps,
               double weight_decay, bool decoupled, bool maximize) {
  const Check check = check_of("adam_step", params, lr);
  const Hyperparameters hyper = {check_setting(check, "lr", lr, 0), check_setting(check, "beta1", beta1, 0, 1),
                                 check_setting(check, "beta2", beta2, 0, 1)};
  check.at_least("eps", eps, 0);
  check.at_least("weight_decay", weight_decay, 0);
  UpdateRule rule = {};
  rule.adam = true;
  rule.eps = real(eps);
  rule.weight_decay = real(weight_decay);
  rule.decoupled = decoupled;
  rule.maximize = maximize;
  step("adam_step", check, rule, hyper,
       {{"params", params}, {"grads", grads}, {"exp_avgs", exp_avgs}, {"exp_avg_sqs", exp_avg_sqs}}, steps);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  define(m,
         "sgd_step(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] velocities, Tensor lr, Tensor momentum, float "
         "weight_decay=0., bool nesterov=False, bool maximize=False) -> ()",
         sgd_step);
  define(m,
         "adam_step(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] exp_avgs, Tensor(c!)[] exp_avg_sqs, Tensor[] "
         "steps, Tensor lr, Tensor beta1, Tensor beta2, float eps=1e-08, float weight_decay=0., bool decoupled=False, "
         "bool maximize=False) -> ()",
         adam_step);
}

}  // namespace bt
