// The optimisers' updates, as torch.optim has them. SGD's velocity and momentum take the places of Adam's first average
// and beta.
#pragma once
#include "common/convert.h"
#include "common/operand.h"
#include "common/vec_math.h"
#include "cpu/kernel.h"

namespace bt {

// A 0-d tensor. One on the CPU travels by value, with 1 - value, which float32 would not give well afterwards.
struct Setting {
  Real value, rest;
  DType dtype;  // kAbsent: by value
};

// A parameter, its gradient and its states are dense, and lie alike. A state may be absent.
struct Member {
  i64 count;
  Operand param, grad, first, second;
  Setting step;
};

struct Rule {
  Setting lr, beta1, beta2;
  Real eps, weight_decay;
  int adam, decoupled, nesterov, maximize;
};

// The numbers of one parameter's step.
template <typename V>
struct Rates {
  V sign, pull, keep, step, beta1, rest1, beta2, rest2, unbias, eps;
};

// The corrections are 1 - beta^step.
template <typename V, typename A>
BT_FN Rates<V> rates_of(BT_CONSTANT Rule& rule, A lr, A beta1, A rest1, A beta2, A rest2, A correction1, A unbias,
                        A decay, A eps) {
  return {V(rule.maximize ? -1.0f : 1.0f),
          V(rule.decoupled ? A(0) : decay),
          V(rule.decoupled ? A(1) - lr * decay : A(1)),
          V(lr / correction1),
          V(beta1),
          V(rest1),
          V(beta2),
          V(rest2),
          V(unbias),
          V(eps)};
}

template <typename V>
BT_FN void update(bool adam, bool nesterov, bool decays, BT_LOCAL const Rates<V>& r, V grad, BT_LOCAL V& param,
                  BT_LOCAL V& first, BT_LOCAL V& second) {
  grad = decays ? math::fma(param, r.pull, grad * r.sign) : grad * r.sign;
  if (adam) {
    first = math::fma(grad - first, r.rest1, first);
    second = math::fma(grad * r.rest2, grad, second * r.beta2);
    param = param * r.keep - r.step * first / math::fma(math::sqrt(second), r.unbias, r.eps);
  } else {
    first = math::fma(first, r.beta1, grad);
    param = param - r.step * (nesterov ? math::fma(first, r.beta1, grad) : first);
  }
}

// `data` has each member's four tensors in turn. Every setting travels by value.
BT_CPU_KERNEL(update_all, const Rule& rule, i64 members, const Member* member, void* const* data)

}  // namespace bt
