"""Optimiser steps."""

from collections.abc import Sequence

from torch import Tensor

from ..._runtime.family import Family
from ..._runtime.library import ops
from ..._runtime.records import OURS
from ..arguments import as_real, unrecorded

__all__ = ["adam_step", "sgd_step"]

family = Family(__name__)


def _each(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """What is no sequence of tensors is left for the op to refuse."""
    return tensors if tensors is None or isinstance(tensors, Tensor) else [unrecorded(t) for t in tensors]


def _numbers(values: Sequence[Tensor | float]) -> list[Tensor]:
    return [unrecorded(as_real(value)) for value in values]


def sgd_step(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    velocities: Sequence[Tensor],
    lr: Tensor | float,
    momentum: Tensor | float,
    weight_decay: float = 0.0,
    nesterov: bool = False,
    maximize: bool = False,
) -> None:
    """One update of `torch.optim.SGD` on all the parameters, in place.

    Args:
        velocities: one for each parameter, which start as zeros; or none at all, with a momentum of 0.
        lr: like the momentum, a number, or a tensor of one that is on the CPU or the parameters' device.
    """
    tensors = *map(_each, (params, grads, velocities)), *_numbers((lr, momentum))
    ops.sgd_step.default(*tensors, weight_decay, nesterov, maximize)


def adam_step(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    exp_avgs: Sequence[Tensor],
    exp_avg_sqs: Sequence[Tensor],
    steps: Sequence[Tensor | float],
    lr: Tensor | float,
    beta1: Tensor | float,
    beta2: Tensor | float,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    decoupled: bool = False,
    maximize: bool = False,
) -> None:
    """One update of `torch.optim.Adam`, or if `decoupled` of `AdamW`, on all the parameters, in place.

    Args:
        grads: one for each parameter, of its shape.
        exp_avgs: like exp_avg_sqs, one for each parameter. They start as zeros, are updated in place, and may be
            float32 beside a half parameter.
        steps: the number of this update for each parameter, from 1. They are only read.
        lr: like the betas and the steps, a number, or a tensor of one that is on the CPU or the parameters' device.
    """
    tensors = *map(_each, (params, grads, exp_avgs, exp_avg_sqs)), _numbers(steps), *_numbers((lr, beta1, beta2))
    ops.adam_step.default(*tensors, eps, weight_decay, decoupled, maximize)


family.declare("sgd_step", "adam_step", cpu=OURS, gpu=OURS)
