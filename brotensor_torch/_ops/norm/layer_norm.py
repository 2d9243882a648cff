"""Norms of layers, groups, batches and channels."""

import math
from typing import Any

import torch
from torch import Tensor

from ..._runtime.check import Check
from ..._runtime.library import gradient, gradient_through, ops
from ..arguments import unrecorded
from ..gradients import differentiate_reference, wide_dtype
from . import reference

__all__ = ["batch_norm", "batch_norm_inference", "group_norm", "l2_normalize_nchw", "layer_norm"]


def layer_norm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    """`F.layer_norm` over the last dimension, of which weight and bias have the size. The result has x's dtype."""
    return ops.layer_norm.default(x, weight, bias, eps)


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


def _wanted(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    return tuple(grads[i] if needed else None for i, needed in enumerate(ctx.needs_input_grad))


def _save_layer(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, ctx.eps = inputs
    ctx.save_for_backward(x, weight)


def _layer_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    if torch.is_grad_enabled():
        # The bias is not saved, as no derivative depends on its value.
        bias = x.new_zeros(x.shape[-1], dtype=wide_dtype(x), requires_grad=True)
        return differentiate_reference(reference.layer_norm, (x, weight, bias, ctx.eps), [grad], ctx.needs_input_grad)
    return _wanted(ctx, *ops._layer_norm_backward(grad, x, weight, ctx.eps, any(ctx.needs_input_grad[1:])))


def _save_channels(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, ctx.groups, weight, bias, *ctx.options = inputs
    ctx.mark_non_differentiable(output[3])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output[1:], x, weight, bias)


def _channels_backward(ctx: Any, grad: Tensor | None, *others: Tensor | None) -> tuple[Tensor | None, ...]:
    *statistics, x, weight, bias = ctx.saved_tensors
    if torch.is_grad_enabled():
        inputs, upstream = (x, ctx.groups, weight, bias, *ctx.options), [grad, *others[:2]]
        return differentiate_reference(reference._channel_norm_forward, inputs, upstream, ctx.needs_input_grad)
    grads = torch.zeros_like(x) if grad is None else grad, *others[:2]
    grad_x, *affine = ops._channel_norm_backward(*grads, *statistics, x, ctx.groups, weight, bias, *ctx.options)
    return _wanted(ctx, grad_x, None, *affine)


def _save_given(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, mean, var, weight, _, ctx.eps = inputs
    ctx.save_for_backward(x, mean, var, weight)


def _given_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, mean, var, weight = ctx.saved_tensors
    grad_x, grad_weight, grad_bias = ops._channel_norm_backward(
        grad, None, None, mean, var, None, x, None, weight, None, ctx.eps, "none"
    )
    grad_mean = grad_var = None
    if any(ctx.needs_input_grad[1:3]):
        rstd = (var.to(grad_bias.dtype) + ctx.eps).rsqrt()
        slope = -rstd if weight is None else -rstd * weight
        grad_mean, grad_var = slope * grad_bias, 0.5 * slope * rstd * grad_weight
    return _wanted(ctx, grad_x, grad_mean, grad_var, grad_weight, grad_bias)


def _save_length(ctx: Any, inputs: tuple[Tensor, float], output: Tensor) -> None:
    x, ctx.eps = inputs
    ctx.save_for_backward(x)


def _length_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _wanted(ctx, ops._l2_normalize_backward(grad, *ctx.saved_tensors, ctx.eps))


gradient(ops.layer_norm.default, _save_layer, _layer_backward)
gradient(ops._channel_norm_forward.default, _save_channels, _channels_backward)
gradient_through(ops.group_norm.default, lambda *args: ops._channel_norm_forward(*args)[0])
gradient_through(ops.batch_norm.default, lambda x, *rest: ops._channel_norm_forward(x, None, *rest, "none")[:3])
gradient(ops.batch_norm_inference.default, _save_given, _given_backward)
gradient(ops.l2_normalize_nchw.default, _save_length, _length_backward)
