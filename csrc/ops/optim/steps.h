// The optimisers' updates, as torch.optim has them. SGD's velocity and momentum take the places of Adam's first average
// and beta.
#pragma once
#include "common/convert.h"
#include "common/operand.h"
#include "common/vec_math.h"
#include "cpu/kernel.h"

namespace bt {

// A hyperparameter, from a 0-d tensor. One on the CPU is passed by value, with its complement 1 - value, which would
// lose digits if it were computed in float32.
struct Setting {
  Real value, complement;
  DType dtype;  // kAbsent: by value
};

// A parameter, its gradient and its states are dense, with the same strides. A state may be absent.
struct Parameter {
  i64 count;
  Operand param, grad, first_moment, second_moment;
  Setting step;
};

struct UpdateRule {
  Setting lr, beta1, beta2;
  Real eps, weight_decay;
  int adam, decoupled, nesterov, maximize;
};

// The numbers of one parameter's step.
template <typename V>
struct StepConstants {
  V sign;             // of the gradient: -1 to maximise
  V l2_decay;         // the weight decay that is added to the gradient
  V decoupled_decay;  // 1 - lr weight_decay, which multiplies the parameter in AdamW
  V step_size;        // lr / (1 - beta1^step)
  V beta1, one_minus_beta1, beta2, one_minus_beta2;
  V rsqrt_correction2;  // 1 / sqrt(1 - beta2^step)
  V eps;
};

// The corrections are 1 - beta^step.
template <typename V, typename A>
BT_FN StepConstants<V> step_constants(BT_CONSTANT UpdateRule& rule, A lr, A beta1, A one_minus_beta1, A beta2,
                                      A one_minus_beta2, A correction1, A rsqrt_correction2, A decay, A eps) {
  return {V(rule.maximize ? -1.0f : 1.0f),
          V(rule.decoupled ? A(0) : decay),
          V(rule.decoupled ? A(1) - lr * decay : A(1)),
          V(lr / correction1),
          V(beta1),
          V(one_minus_beta1),
          V(beta2),
          V(one_minus_beta2),
          V(rsqrt_correction2),
          V(eps)};
}

template <typename V>
BT_FN void update(bool adam, bool nesterov, bool decays, BT_LOCAL const StepConstants<V>& r, V grad, BT_LOCAL V& param,
                  BT_LOCAL V& first_moment, BT_LOCAL V& second_moment) {
  grad = decays ? math::fma(param, r.l2_decay, grad * r.sign) : grad * r.sign;
  if (adam) {
    first_moment = math::fma(grad - first_moment, r.one_minus_beta1, first_moment);
    second_moment = math::fma(grad * r.one_minus_beta2, grad, second_moment * r.beta2);
    param = param * r.decoupled_decay -
            r.step_size * first_moment / math::fma(math::sqrt(second_moment), r.rsqrt_correction2, r.eps);
  } else {
    first_moment = math::fma(first_moment, r.beta1, grad);
    param = param - r.step_size * (nesterov ? math::fma(first_moment, r.beta1, grad) : first_moment);
  }
}

// `data` has four pointers for each parameter: its own, its gradient's and its two states'. Every setting is passed by
// value.
BT_CPU_KERNEL(optimizer_step, const UpdateRule& rule, i64 parameters, const Parameter* parameter, void* const* data)

}  // namespace bt
