from collections.abc import Sequence

from torch import Tensor

from ..reference import require, wide

Tensors = Sequence[Tensor]


def _number(t: Tensor) -> Tensor:
    return t.reshape(()).double() if t.is_cpu else t.reshape(()).float()


def sgd_step(
    params: Tensors,
    grads: Tensors,
    velocities: Tensors,
    lr: Tensor,
    momentum: Tensor,
    weight_decay: float = 0.0,
    nesterov: bool = False,
    maximize: bool = False,
) -> None:
    if params and not velocities:
        require(momentum == 0, "sgd_step: momentum must be 0 when there are no velocities")
    for i, (param, grad) in enumerate(zip(params, grads, strict=True)):
        move = grad = wide(-grad if maximize else grad) + weight_decay * wide(param)
        if velocities:
            move = wide(velocities[i]) * _number(momentum) + grad
            velocities[i].copy_(move)
        param.copy_(wide(param) - _number(lr) * (grad + move * _number(momentum) if nesterov else move))


def adam_step(
    params: Tensors,
    grads: Tensors,
    exp_avgs: Tensors,
    exp_avg_sqs: Tensors,
    steps: Tensors,
    lr: Tensor,
    beta1: Tensor,
    beta2: Tensor,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    decoupled: bool = False,
    maximize: bool = False,
) -> None:
    lr, beta1, beta2 = map(_number, (lr, beta1, beta2))
    for param, grad, exp_avg, exp_avg_sq, step in zip(params, grads, exp_avgs, exp_avg_sqs, steps, strict=True):
        grad = wide(-grad if maximize else grad) + (0 if decoupled else weight_decay * wide(param))
        first, second = beta1 * wide(exp_avg) + (1 - beta1) * grad, beta2 * wide(exp_avg_sq) + (1 - beta2) * grad**2
        move = first / (1 - beta1 ** _number(step)) / ((second / (1 - beta2 ** _number(step))).sqrt() + eps)
        param.copy_(wide(param) * (1 - lr * weight_decay * decoupled) - lr * move)
        exp_avg.copy_(first)
        exp_avg_sq.copy_(second)
