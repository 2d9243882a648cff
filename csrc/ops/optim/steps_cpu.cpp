#include <algorithm>

#include "cpu/block.h"
#include "cpu/lanes.h"
#include "cpu/threads.h"
#include "ops/optim/steps.h"

namespace bt::cpu::BT_ISA {
namespace {

template <typename A>
Rates<Vec<A>> rates_for(const Rule& rule, const Member& member) {
  const auto of = [](const Real& real) { return value_of<double>(real); };
  const auto correction = [&](const Setting& beta) {
    return rule.adam ? 1 - std::pow(of(beta.value), of(member.step.value)) : 1;
  };
  return rates_of<Vec<A>, double>(rule, of(rule.lr.value), of(rule.beta1.value), of(rule.beta1.rest),
                                  of(rule.beta2.value), of(rule.beta2.rest), correction(rule.beta1),
                                  1 / std::sqrt(correction(rule.beta2)), of(rule.weight_decay), of(rule.eps));
}

template <bool kAdam, typename T>
void update_stretch(const Rule& rule, const Rates<Vec<Acc<T>>>& given, i64 n, T* params, const T* grads, T* firsts,
                    T* seconds) {
  using V = Vec<Acc<T>>;
  const Rates<V> rates = given;
  const bool nesterov = rule.nesterov, decays = !rule.decoupled && rule.weight_decay.value != 0;
  for_lanes<Acc<T>>(n, [&](i64 i, auto count) BT_INLINE {
    V param = load(params + i, count), first = kAdam || firsts ? load(firsts + i, count) : V(0),
      second = kAdam ? load(seconds + i, count) : V(0);
    update(kAdam, nesterov, decays, rates, load(grads + i, count), param, first, second);
    store(params + i, param, count);
    if (kAdam || firsts) store(firsts + i, first, count);
    if (kAdam) store(seconds + i, second, count);
  });
}

template <typename T>
void update_member(const Rule& rule, const Member& member, void* const* data, i64 begin, i64 end) {
  using A = Acc<T>;
  const Rates<Vec<A>> rates = rates_for<A>(rule, member);
  const DType dtypes[] = {member.param.dtype, member.grad.dtype, member.first.dtype, member.second.dtype};
  const auto run = [&]<typename U>(i64 n, U* const* at) {
    (rule.adam ? update_stretch<true, U> : update_stretch<false, U>)(rule, rates, n, at[0], at[1], at[2], at[3]);
  };
  if (std::ranges::all_of(dtypes, [&](DType dtype) { return dtype == dtypes[0] || dtype == kAbsent; })) {
    T* at[4];
    for (int k = 0; k < 4; ++k) at[k] = data[k] ? static_cast<T*>(data[k]) + begin : nullptr;
    return run(end - begin, at);
  }
  constexpr i64 kPiece = 512;
  alignas(64) A spare[4][kPiece];
  for (i64 i = begin; i < end; i += kPiece) {
    const i64 n = lesser(kPiece, end - i);
    A* at[4];
    for (int k = 0; k < 4; ++k)
      at[k] = data[k] ? const_cast<A*>(read_row(advance(data[k], dtypes[k], i), dtypes[k], 1, n, spare[k])) : nullptr;
    run(n, at);
    for (const int k : {0, 2, 3}) {
      if (at[k] == spare[k]) write_row(at[k], n, advance(data[k], dtypes[k], i), dtypes[k]);
    }
  }
}

}  // namespace

// The members lie end to end in one range, which the threads share, so many small ones cost one barrier.
void update_all(const Rule& rule, i64 members, const Member* member, void* const* data) {
  constexpr i64 kUnit = 64;
  i64 units = 0;
  for (i64 m = 0; m < members; ++m) units += ceil_div(member[m].count, kUnit);
  parallel_for(units, 2 * kUnit, [&](i64 begin, i64 end) {
    for (i64 m = 0, start = 0; m < members && start < end; start += ceil_div(member[m++].count, kUnit)) {
      const i64 first = greater<i64>(begin - start, 0) * kUnit, last = lesser((end - start) * kUnit, member[m].count);
      if (first >= last) continue;
      with_storage_type(member[m].param.dtype,
                        [&]<typename T>(T) { update_member<T>(rule, member[m], data + 4 * m, first, last); });
    }
  });
}

}  // namespace bt::cpu::BT_ISA
