#include <algorithm>
#include <cmath>

#include "host/library.h"
#include "host/overlap.h"
#include "ops/optim/steps_gpu.h"

namespace bt {
namespace {

struct List {
  const char* name;
  at::TensorList tensors;
};

// A checked setting, and its tensor if that is read on the device.
struct Dial {
  Setting setting = {};
  Tensor tensor;
};

// A value that the host can read must be from `low` up to, but not at, `high`.
Dial dial(const Check& check, const char* name, const Tensor& t, double low, double high = INFINITY) {
  const bool by_value = t.defined() && t.dim() == 0 && t.is_cpu();
  if (!by_value) check.device(name, t);
  check.that(t.dim() <= 1 && holds(t.sym_numel().sym_eq(1)), name, "must be one number, got shape ", t.sym_sizes());
  check.real(name, t.scalar_type(), by_value);
  if (check.fake()) return {};
  if (!by_value && !check.on_cpu()) return {{{}, {}, element_type(t.scalar_type())}, t};
  const double value = number_in(t).toDouble();
  if (high == INFINITY) check.at_least(name, value, low);
  check.that(value >= low && value < high, name, "must be at least ", low, " and below ", high, ", got ", value);
  return {{real(value), real(1 - value), kAbsent}, {}};
}

// Only tensors whose stretches of one storage meet are compared in full.
void check_apart(const Check& check, std::initializer_list<List> lists) {
  struct Stretch {
    const void* storage;
    i64 begin, end;
    const char* name;
    const Tensor* tensor;
    bool written;
  };
  std::vector<Stretch> all;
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
  std::ranges::stable_sort(all, {}, [](const Stretch& s) { return std::pair(uintptr_t(s.storage), s.begin); });
  for (auto a = all.begin(); a != all.end(); ++a) {
    for (auto b = a + 1; b != all.end() && b->storage == a->storage && b->begin < a->end; ++b) {
      const Stretch &written = a->written ? *a : *b, &other = a->written ? *b : *a;
      if (written.written)
        check.apart(written.name, *written.tensor, written.name == other.name ? "another of them" : other.name,
                    *other.tensor);
    }
  }
}

// A member's tensors, or copies of those that do not lie as its parameter does.
struct Dense {
  Tensor tensors[4];

  Dense(std::initializer_list<List> lists, size_t index) {
    const Tensor& param = lists.begin()->tensors[index];
    tensors[0] = param.is_non_overlapping_and_dense() ? param : param.contiguous();
    for (size_t k = 1; k < lists.size(); ++k) {
      if (lists.begin()[k].tensors.empty()) continue;
      const Tensor& t = lists.begin()[k].tensors[index];
      bool alike = true;
      for (i64 d = 0; d < t.dim(); ++d) alike &= t.size(d) == 1 || t.stride(d) == tensors[0].stride(d);
      tensors[k] = alike ? t : t.new_empty_strided(t.sizes(), tensors[0].strides()).copy_(t);
    }
  }

  Member member(const Setting& step) const {
    const auto flat = [&](int k) {
      return tensors[k].defined() ? Operand{{}, 1, dtype_of(tensors[k]), misalignment(tensors[k]) == 0} : Operand{};
    };
    return {tensors[0].numel(), flat(0), flat(1), flat(2), flat(3), step};
  }
};

void launch_on_gpu(const Rule& rule, const Dial (&dials)[3], const std::vector<Dense>& dense,
                   const std::vector<Dial>& steps) {
  for (size_t first = 0; first < dense.size(); first += gpu::kMembers) {
    gpu::UpdateParams p = {rule, {}, {}};
    const Tensor* tensors[3 + 5 * gpu::kMembers] = {present(dials[0].tensor), present(dials[1].tensor),
                                                    present(dials[2].tensor)};
    i64 blocks = 0;
    for (size_t m = 0; m < gpu::kMembers; p.end[m++] = blocks) {
      if (first + m >= dense.size()) continue;
      p.member[m] = dense[first + m].member(steps[first + m].setting);
      for (int k = 0; k < 4; ++k) tensors[3 + 5 * m + k] = present(dense[first + m].tensors[k]);
      tensors[3 + 5 * m + 4] = present(steps[first + m].tensor);
      blocks += gpu::flat_blocks(1, p.member[m].count);
    }
    if (blocks > 0) gpu::submit({gpu::Listed<gpu::Update>::kernel, blocks, &p, tensors});
  }
}

// The lists are the parameters, the gradients and the states.
void step(const char* op, const Check& check, Rule rule, const Dial (&dials)[3], std::initializer_list<List> lists,
          at::TensorList step_counts) {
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
  std::vector<Dial> steps(params.size());
  for (size_t i = 0; i < params.size(); ++i) {
    check.device("params", params[i]);
    const Check own(op, "params", params[i]);
    for (const List& list : lists) {
      if (list.tensors.empty()) continue;
      own.floating(list.name, list.tensors[i]);
      own.shape(list.name, list.tensors[i], params[i].sym_sizes());
    }
    if (rule.adam) steps[i] = dial(check, "steps", step_counts[i], 1);
  }
  if (check.fake()) return;
  check_apart(check, lists);

  rule.lr = dials[0].setting, rule.beta1 = dials[1].setting, rule.beta2 = dials[2].setting;
  std::vector<Dense> dense;
  for (size_t i = 0; i < params.size(); ++i) dense.emplace_back(lists, i);
  if (check.on_cpu()) {
    std::vector<Member> members;
    std::vector<void*> data;
    for (size_t i = 0; i < params.size(); ++i) {
      members.push_back(dense[i].member(steps[i].setting));
      for (int k = 0; k < 4; ++k) {
        const Tensor* t = present(dense[i].tensors[k]);
        data.push_back(k == 1 ? const_cast<void*>(cpu::address<const void>(t)) : cpu::address<void>(t));
      }
    }
    cpu::update_all.run(rule, members.size(), members.data(), data.data());
  } else {
    launch_on_gpu(rule, dials, dense, steps);
  }
  for (size_t k = 0; k < lists.size(); ++k) {
    const at::TensorList given = lists.begin()[k].tensors;
    for (size_t i = 0; k != 1 && i < given.size(); ++i) {
      if (!given[i].is_same(dense[i].tensors[k])) given[i].copy_(dense[i].tensors[k]);
    }
  }
}

Check check_of(const char* op, at::TensorList params, const Tensor& lr) {
  return params.empty() ? Check(op, "lr", lr, Check::NoActivations{}) : Check(op, "params", params[0]);
}

void sgd_step(at::TensorList params, at::TensorList grads, at::TensorList velocities, const Tensor& lr,
              const Tensor& momentum, double weight_decay, bool nesterov, bool maximize) {
  const Check check = check_of("sgd_step", params, lr);
  const Dial dials[] = {dial(check, "lr", lr, 0), dial(check, "momentum", momentum, 0), {}};
  check.at_least("weight_decay", weight_decay, 0);
  const double known = dials[1].setting.value.value;
  check.that(known == 0 || params.empty() || !velocities.empty(), "momentum",
             "must be 0 when there are no velocities, got ", known);
  step("sgd_step", check, {{}, {}, {}, {}, real(weight_decay), false, false, nesterov, maximize}, dials,
       {{"params", params}, {"grads", grads}, {"velocities", velocities}}, {});
}

void adam_step(at::TensorList params, at::TensorList grads, at::TensorList exp_avgs, at::TensorList exp_avg_sqs,
               at::TensorList steps, const Tensor& lr, const Tensor& beta1, const Tensor& beta2, double eps,
               double weight_decay, bool decoupled, bool maximize) {
  const Check check = check_of("adam_step", params, lr);
  const Dial dials[] = {dial(check, "lr", lr, 0), dial(check, "beta1", beta1, 0, 1), dial(check, "beta2", beta2, 0, 1)};
  check.at_least("eps", eps, 0);
  check.at_least("weight_decay", weight_decay, 0);
  step("adam_step", check, {{}, {}, {}, real(eps), real(weight_decay), true, decoupled, false, maximize}, dials,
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
