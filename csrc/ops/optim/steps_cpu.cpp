#include <algorithm>

#include "cpu/block.h"
#include "cpu/lanes.h"
#include "cpu/threads.h"
#include "ops/optim/steps.h"

namespace bt::cpu::BT_ISA {
namespace {

template <typename A>
StepConstants<Vec<A>> step_constants_for(const UpdateRule& rule, const Parameter& parameter) {
  const auto as_double = [](const Real& real) { return value_of<double>(real); };
  const auto correction = [&](const Setting& beta) {
    return rule.adam ? 1 - std::pow(as_double(beta.value), as_double(parameter.step.value)) : 1;
  };
  return step_constants<Vec<A>, double>(
      rule, as_double(rule.lr.value), as_double(rule.beta1.value), as_double(rule.beta1.complement),
      as_double(rule.beta2.value), as_double(rule.beta2.complement), correction(rule.beta1),
      1 / std::sqrt(correction(rule.beta2)), as_double(rule.weight_decay), as_double(rule.eps));
}

template <bool kAdam, typename T>
void update_range(const UpdateRule& rule, const StepConstants<Vec<Acc<T>>>& given, i64 n, T* params, const T* grads,
                  T* first_moments, T* second_moments) {
  using V = Vec<Acc<T>>;
  const StepConstants<V> constants = given;
  const bool nesterov = rule.nesterov, decays = !rule.decoupled && rule.weight_decay.value != 0;
  for_lanes<Acc<T>>(n, [&](i64 i, auto count) BT_INLINE {
    V param = load(params + i, count), first = kAdam || first_moments ? load(first_moments + i, count) : V(0),
      second = kAdam ? load(second_moments + i, count) : V(0);
    update(kAdam, nesterov, decays, constants, load(grads + i, count), param, first, second);
    store(params + i, param, count);
    if (kAdam || first_moments) store(first_moments + i, first, count);
    if (kAdam) store(second_moments + i, second, count);
  });
}

template <typename T>
void update_parameter(const UpdateRule& rule, const Parameter& parameter, void* const* data, i64 begin, i64 end) {
  using A = Acc<T>;
  const StepConstants<Vec<A>> constants = step_constants_for<A>(rule, parameter);
  const DType dtypes[] = {parameter.param.dtype, parameter.grad.dtype, parameter.first_moment.dtype,
                          parameter.second_moment.dtype};
  const auto run = [&]<typename U>(i64 n, U* const* at) {
    (rule.adam ? update_range<true, U> : update_range<false, U>)(rule, constants, n, at[0], at[1], at[2], at[3]);
  };
  if (std::ranges::all_of(dtypes, [&](DType dtype) { return dtype == dtypes[0] || dtype == kAbsent; })) {
    T* at[4];
    for (int k = 0; k < 4; ++k) at[k] = data[k] ? static_cast<T*>(data[k]) + begin : nullptr;
    return run(end - begin, at);
  }
  constexpr i64 kPiece = 512;
  alignas(64) A staging[4][kPiece];
  for (i64 i = begin; i < end; i += kPiece) {
    const i64 n = min(kPiece, end - i);
    A* at[4];
    for (int k = 0; k < 4; ++k)
      at[k] = data[k] ? const_cast<A*>(read_row(advance(data[k], dtypes[k], i), dtypes[k], 1, n, staging[k])) : nullptr;
    run(n, at);
    for (const int k : {0, 2, 3}) {  // all but the gradient
      if (at[k] == staging[k]) write_row(at[k], n, advance(data[k], dtypes[k], i), dtypes[k]);
    }
  }
}

}  // namespace

// The threads share all the parameters' elements as one range, so many small parameters cost one barrier.
void optimizer_step(const UpdateRule& rule, i64 parameters, const Parameter* parameter, void* const* data) {
  constexpr i64 kUnit = 64;
  i64 units = 0;
  for (i64 m = 0; m < parameters; ++m) units += ceil_div(parameter[m].count, kUnit);
  parallel_for(units, 2 * kUnit, [&](i64 begin, i64 end) {
    for (i64 m = 0, start = 0; m < parameters && start < end; start += ceil_div(parameter[m++].count, kUnit)) {
      const i64 first = max<i64>(begin - start, 0) * kUnit, last = min((end - start) * kUnit, parameter[m].count);
      if (first >= last) continue;
      with_storage_type(parameter[m].param.dtype,
                        [&]<typename T>(T) { update_parameter<T>(rule, parameter[m], data + 4 * m, first, last); });
    }
  });
}

}  // namespace bt::cpu::BT_ISA
