#pragma once
#include "gpu/element.h"
#include "ops/optim/steps.h"

namespace bt {
namespace gpu {

// Params hold no pointers, so a launch takes as many parameters as Metal has buffers for.
BT_CONST int kMembers = 5;

struct UpdateParams {
  Rule rule;
  Member member[kMembers];
  i64 end[kMembers];  // of each one's blocks
};

struct MemberBuffers {
  BT_GLOBAL void *param, *first, *second;
  BT_GLOBAL const void *grad, *step;
};

#define BT_MEMBER(i)                                                                                            \
  BT_GLOBAL void *param##i, BT_GLOBAL const void *grad##i, BT_GLOBAL void *first##i, BT_GLOBAL void *second##i, \
      BT_GLOBAL const void *step##i
#define BT_BUFFERS_OF(i) {param##i, first##i, second##i, grad##i, step##i}

struct Update {
  typedef UpdateParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = kFlatThreads;

  static BT_FN float value_of(BT_GLOBAL const void* data, BT_CONSTANT Setting& s) {
    return read_element(data, s.dtype, 0, float(s.value.value));
  }
  static BT_FN float rest_of(float value, BT_CONSTANT Setting& s) {
    return s.dtype == kAbsent ? float(s.rest.value) : 1.0f - value;
  }

  // 1 - beta^step. The last term of the logarithm is what rounding beta lost.
  static BT_FN float correction(float beta, float rest, float step) {
    return beta == 0.0f ? 1.0f : -math::expm1_of_negative(step * (math::log(beta) + (1.0f - beta - rest)));
  }

  static BT_FN void run(Place at, BT_SHARED Shared&, BT_CONSTANT Params& p, BT_GLOBAL const void* lrs,
                        BT_GLOBAL const void* beta1s, BT_GLOBAL const void* beta2s, BT_MEMBER(0), BT_MEMBER(1),
                        BT_MEMBER(2), BT_MEMBER(3), BT_MEMBER(4)) {
    const MemberBuffers all[kMembers] = {BT_BUFFERS_OF(0), BT_BUFFERS_OF(1), BT_BUFFERS_OF(2), BT_BUFFERS_OF(3),
                                         BT_BUFFERS_OF(4)};
    MemberBuffers b = all[0];
    int index = 0;
    BT_UNROLL
    for (int m = 1; m < kMembers; ++m) {
      if (at.block < p.end[m - 1]) continue;
      b = all[m];
      index = m;
    }
    BT_CONSTANT Member& member = p.member[index];
    BT_CONSTANT Rule& rule = p.rule;
    const i64 column = ((at.block - (index > 0 ? p.end[index - 1] : 0)) * kThreads + at.rank) * kPack;
    if (column >= member.count) return;
    const Span of_param = span(member.param, 0, column, member.count),
               of_grad = span(member.grad, 0, column, member.count);
    const Span of_first = span(member.first, 0, column, member.first.dtype == kAbsent ? 0 : member.count);
    const Span of_second = span(member.second, 0, column, rule.adam ? member.count : 0);
    const Raw raw[4] = {fetch(b.param, of_param), fetch(b.grad, of_grad), fetch(b.first, of_first),
                        fetch(b.second, of_second)};

    const float beta1 = value_of(beta1s, rule.beta1), beta2 = value_of(beta2s, rule.beta2),
                step = value_of(b.step, member.step);
    const float rest1 = rest_of(beta1, rule.beta1), rest2 = rest_of(beta2, rule.beta2);
    if (member.first.dtype == kAbsent && beta1 != 0.0f) {
      if (column == 0)
        report(at, "brotensor::sgd_step: momentum must be 0 when there are no velocities, got thousandths: ",
               i64(beta1 * 1000.0f));
      return;
    }
    const Rates<float> rates = rates_of<float, float>(
        rule, value_of(lrs, rule.lr), beta1, rest1, beta2, rest2, rule.adam ? correction(beta1, rest1, step) : 1.0f,
        rule.adam ? math::rsqrt(correction(beta2, rest2, step)) : 1.0f, rule.weight_decay.value, rule.eps.value);
    const Pack grad = unpack(raw[1], of_grad.dtype);
    Pack param = unpack(raw[0], of_param.dtype), first = unpack(raw[2], of_first.dtype),
         second = unpack(raw[3], of_second.dtype);
    BT_UNROLL
    for (int i = 0; i < kPack; ++i)
      update(rule.adam != 0, rule.nesterov != 0, rates.pull != 0.0f, rates, grad.v[i], param.v[i], first.v[i],
             second.v[i]);
    store(b.param, of_param, param);
    store(b.first, of_first, first);
    store(b.second, of_second, second);
  }
};

BT_KERNEL(Update)

}  // namespace gpu
}  // namespace bt
