"""Norms of groups, batches and channels."""

import math
from typing import Any

import torch
from torch import Tensor

from ..._runtime.autograd import Grads, Saved, differentiate_reference
from ..._runtime.check import Check
from ..._runtime.family import Family
from ..._runtime.library import ops
from ..._runtime.records import OURS, Backward, Through
from ..arguments import unrecorded

__all__ = ["batch_norm", "batch_norm_inference", "group_norm", "l2_normalize_nchw"]

family = Family(__name__)


def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    activation: str = "none",
) -> Tensor:
    """`F.group_norm` on `[N, C, ...]` in either layout, and then one of `linear`'s activations."""
    return ops.group_norm.default(x, num_groups, weight, bias, eps, activation)


def batch_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    momentum: Tensor | float = 0.1,
) -> tuple[Tensor, Tensor, Tensor]:
    """`F.batch_norm` in training, on `[N, C, ...]` in either layout.

    Args:
        running_mean: `[C]`. It moves towards the batch's mean in place, unless the batch is empty.
        running_var: `[C]`, likewise towards the unbiased variance.
        momentum: how far they move.

    Returns:
        y, and the batch's mean and biased variance in float32 (float64 for float64). All three are differentiable.
    """
    y, mean, var = ops.batch_norm.default(x, weight, bias, eps)
    if running_mean is None and running_var is None:
        return y, mean, var
    check, count = Check("batch_norm", "x", x), x.shape[0] * math.prod(x.shape[2:])
    check.floating("running_mean", running_mean, mean.shape)
    check.floating("running_var", running_var, mean.shape)
    check.that(count != 1, "x", "must have more than one value for each channel, got shape ", x.shape)
    if count > 0:
        for running, found in ((running_mean, mean.detach()), (running_var, var.detach() * (count / (count - 1)))):
            if running is not None:
                running = unrecorded(running)
                running.add_(unrecorded((found - running) * momentum))
    return y, mean, var


def batch_norm_inference(
    x: Tensor, mean: Tensor, var: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """`F.batch_norm` with given statistics, each `[C]`. Those get gradients too."""
    return ops.batch_norm_inference.default(x, mean, var, weight, bias, eps)


def l2_normalize_nchw(x: Tensor, eps: float = 1e-12) -> Tensor:
    """`F.normalize(x, dim=1, eps=eps)` on `[N, C, ...]` in either layout."""
    return ops.l2_normalize_nchw.default(x, eps)


def _group_norm(**arguments: Any) -> Tensor:
    return ops._channel_norm_forward.default(**arguments)[0]


def _batch_norm(**arguments: Any) -> Any:
    return ops._channel_norm_forward.default(**arguments, num_groups=None, activation="none")[:3]


def _backward(saved: Saved, grad: Tensor | None, grad_mean: Tensor | None, grad_var: Tensor | None) -> Grads:
    if torch.is_grad_enabled():
        return differentiate_reference(saved, grad, grad_mean, grad_var)
    grad = torch.zeros_like(saved.x) if grad is None else grad
    grad_x, grad_weight, grad_bias = ops._channel_norm_backward.default(
        grad, grad_mean, grad_var, saved.mean, saved.var, saved.low, *saved.arguments()
    )
    return {"x": grad_x, "weight": grad_weight, "bias": grad_bias}


def _inference_backward(saved: Saved, grad: Tensor) -> Grads:
    x, mean, var, weight, eps = saved.arguments("x", "mean", "var", "weight", "eps")
    grad_x, grad_weight, grad_bias = ops._channel_norm_backward.default(
        grad, None, None, mean, var, None, x, None, weight, None, eps, "none"
    )
    found: Grads = {"x": grad_x, "weight": grad_weight, "bias": grad_bias}
    if saved.needs("mean", "var"):
        rstd = (var.to(grad_bias.dtype) + eps).rsqrt()
        slope = -rstd if weight is None else -rstd * weight  # of the result in the mean
        found |= {"mean": slope * grad_bias, "var": 0.5 * slope * rstd * grad_weight}
    return found


def _normalize_backward(saved: Saved, grad: Tensor) -> Tensor:
    return ops._l2_normalize_backward.default(grad, saved.x, saved.eps)


_AFFINE = "x", "weight", "bias"

family.declare("group_norm", cpu=OURS, gpu=OURS, gradient=Through(_AFFINE, _group_norm, twice=True))
family.declare("batch_norm", cpu=OURS, gpu=OURS, gradient=Through(_AFFINE, _batch_norm, twice=True))
family.declare(
    "_channel_norm_forward",
    cpu=OURS,
    gpu=OURS,
    gradient=Backward(
        _AFFINE, _backward, saves=(*_AFFINE, "mean", "var", "low"), results=("y", "mean", "var"), extras=("low",)
    ),
)
family.declare(
    "batch_norm_inference",
    cpu=OURS,
    gpu=OURS,
    gradient=Backward(
        ("x", "mean", "var", "weight", "bias"), _inference_backward, saves=("x", "mean", "var", "weight")
    ),
)
family.declare("l2_normalize_nchw", cpu=OURS, gpu=OURS, gradient=Backward(("x",), _normalize_backward, saves="inputs"))
family.declare("_channel_norm_backward", "_l2_normalize_backward", cpu=OURS, gpu=OURS)
