#pragma once
#include "gpu/element.h"
#include "ops/optim/steps.h"

namespace bt {
namespace gpu {

// Params hold no pointers, so a launch takes as many parameters as Metal has buffers for.
BT_CONST int kParametersPerLaunch = 5;

struct UpdateParams {
  UpdateRule rule;
  Parameter parameter[kParametersPerLaunch];
  i64 end[kParametersPerLaunch];  // of each one's blocks
};

struct ParameterBuffers {
  BT_GLOBAL void *param, *first_moment, *second_moment;
  BT_GLOBAL const void *grad, *step;
};

#define BT_PARAMETER(i)                                                                     \
  BT_GLOBAL void *param##i, BT_GLOBAL const void *grad##i, BT_GLOBAL void *first_moment##i, \
      BT_GLOBAL void *second_moment##i, BT_GLOBAL const void *step##i
#define BT_BUFFERS_OF(i) {param##i, first_moment##i, second_moment##i, grad##i, step##i}

struct OptimizerStep {
  typedef UpdateParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = kFlatThreads, kResidentBlocks = 3;
  BT_CONST int kPacks = 4;  // for each thread, which share the work of finding the step's constants

  static BT_FN i64 blocks(i64 count) { return ceil_div(flat_blocks(1, count), kPacks); }

  static BT_FN float value_of(BT_GLOBAL const void* data, BT_CONSTANT Setting& s) {
    return read_element(data, s.dtype, 0, float(s.value.value));
  }
  static BT_FN float complement_of(float value, BT_CONSTANT Setting& s) {
    return s.dtype == kAbsent ? float(s.complement.value) : 1.0f - value;
  }

  // 1 - beta^step. The last term of the logarithm is what rounding beta lost.
  static BT_FN float correction(float beta, float complement, float step) {
    return beta == 0.0f ? 1.0f : -math::expm1_of_negative(step * (math::log(beta) + (1.0f - beta - complement)));
  }

  // For a message. NaN gives 0.
  static BT_FN i64 thousandths(float value) {
    return value == value ? i64(min(max(value, -1e12f), 1e12f) * 1000.0f) : 0;
  }

  // The host has checked the settings that travel by value, but cannot read those on the device.
  static BT_FN bool in_range(Place at, bool reports, bool adam, float lr, float beta1, float one_minus_beta1,
                             float beta2, float one_minus_beta2, float step) {
    const bool bad_lr = !(lr >= 0.0f), bad_beta1 = !(beta1 >= 0.0f) || (adam && !(one_minus_beta1 > 0.0f));
    const bool bad_beta2 = adam && !(beta2 >= 0.0f && one_minus_beta2 > 0.0f), bad_step = adam && !(step >= 1.0f);
    if (!(bad_lr || bad_beta1 || bad_beta2 || bad_step)) return true;
    if (!reports) return false;
    if (!adam && bad_lr) {
      report(at, "brotensor::sgd_step: lr must be at least 0, got thousandths: ", thousandths(lr));
    } else if (!adam) {
      report(at, "brotensor::sgd_step: momentum must be at least 0, got thousandths: ", thousandths(beta1));
    } else if (bad_lr) {
      report(at, "brotensor::adam_step: lr must be at least 0, got thousandths: ", thousandths(lr));
    } else if (bad_beta1) {
      report(at, "brotensor::adam_step: beta1 must be at least 0 and below 1, got thousandths: ", thousandths(beta1));
    } else if (bad_beta2) {
      report(at, "brotensor::adam_step: beta2 must be at least 0 and below 1, got thousandths: ", thousandths(beta2));
    } else {
      report(at, "brotensor::adam_step: steps must be at least 1, got thousandths: ", thousandths(step));
    }
    return false;
  }

  static BT_FN void update_pack(BT_CONSTANT UpdateRule& rule, BT_CONSTANT Parameter& parameter, ParameterBuffers b,
                                BT_LOCAL const StepConstants<float>& constants, i64 column) {
    const Span param_span = span(parameter.param, 0, column, parameter.count),
               grad_span = span(parameter.grad, 0, column, parameter.count);
    const Span first_span =
        span(parameter.first_moment, 0, column, parameter.first_moment.dtype == kAbsent ? 0 : parameter.count);
    const Span second_span = span(parameter.second_moment, 0, column, rule.adam ? parameter.count : 0);
    const RawPack raw[4] = {load_raw(b.param, param_span), load_raw(b.grad, grad_span),
                            load_raw(b.first_moment, first_span), load_raw(b.second_moment, second_span)};
    const Pack grad = unpack(raw[1], grad_span.dtype);
    Pack param = unpack(raw[0], param_span.dtype), first_moment = unpack(raw[2], first_span.dtype),
         second_moment = unpack(raw[3], second_span.dtype);
    BT_UNROLL
    for (int i = 0; i < kPack; ++i)
      update(rule.adam != 0, rule.nesterov != 0, constants.l2_decay != 0.0f, constants, grad.v[i], param.v[i],
             first_moment.v[i], second_moment.v[i]);
    store(b.param, param_span, param);
    store(b.first_moment, first_span, first_moment);
    store(b.second_moment, second_span, second_moment);
  }

  static BT_FN void run(Place at, BT_SHARED Shared&, BT_CONSTANT Params& p, BT_GLOBAL const void* lrs,
                        BT_GLOBAL const void* beta1s, BT_GLOBAL const void* beta2s, BT_PARAMETER(0), BT_PARAMETER(1),
                        BT_PARAMETER(2), BT_PARAMETER(3), BT_PARAMETER(4)) {
    const ParameterBuffers all[kParametersPerLaunch] = {BT_BUFFERS_OF(0), BT_BUFFERS_OF(1), BT_BUFFERS_OF(2),
                                                        BT_BUFFERS_OF(3), BT_BUFFERS_OF(4)};
    ParameterBuffers b = all[0];
    int index = 0;
    BT_UNROLL
    for (int m = 1; m < kParametersPerLaunch; ++m) {
      if (at.block < p.end[m - 1]) continue;
      b = all[m];
      index = m;
    }
    BT_CONSTANT Parameter& parameter = p.parameter[index];
    BT_CONSTANT UpdateRule& rule = p.rule;
    const i64 column = ((at.block - (index > 0 ? p.end[index - 1] : 0)) * kPacks * kThreads + at.rank) * kPack;
    if (column >= parameter.count) return;

    const float beta1 = value_of(beta1s, rule.beta1), beta2 = value_of(beta2s, rule.beta2),
                step = value_of(b.step, parameter.step);
    const float one_minus_beta1 = complement_of(beta1, rule.beta1), one_minus_beta2 = complement_of(beta2, rule.beta2);
    const float lr = value_of(lrs, rule.lr);
    if (!in_range(at, column == 0, rule.adam != 0, lr, beta1, one_minus_beta1, beta2, one_minus_beta2, step)) return;
    if (parameter.first_moment.dtype == kAbsent && beta1 != 0.0f) {
      if (column == 0)
        report(at, "brotensor::sgd_step: momentum must be 0 when there are no velocities, got thousandths: ",
               i64(beta1 * 1000.0f));
      return;
    }
    const StepConstants<float> constants =
        step_constants<float, float>(rule, lr, beta1, one_minus_beta1, beta2, one_minus_beta2,
                                     rule.adam ? correction(beta1, one_minus_beta1, step) : 1.0f,
                                     rule.adam ? math::rsqrt(correction(beta2, one_minus_beta2, step)) : 1.0f,
                                     rule.weight_decay.value, rule.eps.value);
    BT_ROLLED
    for (int n = 0; n < kPacks && column + n * kThreads * kPack < parameter.count; ++n)
      update_pack(rule, parameter, b, constants, column + n * kThreads * kPack);
  }
};

BT_KERNEL(OptimizerStep)

}  // namespace gpu
}  // namespace bt
