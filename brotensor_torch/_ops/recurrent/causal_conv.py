"""Causal convolution."""

from typing import Any

import torch
from torch import Tensor

from ..._runtime.library import autocast, gradient, ops
from ..gradients import differentiate_reference
from . import reference

__all__ = ["causal_conv1d", "causal_conv1d_update"]


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str = "none",
    dilation: int = 1,
    initial_state: Tensor | None = None,
    seq_idx: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """A convolution whose last tap is on the current sample. Its reach is `(W - 1) * dilation` samples.

    Args:
        x: `[B, C, T]`. If its channels lie last in memory, so do the result's.
        weight: `[C, W]`, a filter for each channel, or `[out, C / groups, W]` as `nn.Conv1d` stores it.
        bias: a value for each row of the weight.
        activation: as in `linear`.
        dilation: the distance between taps.
        initial_state: `[B, C, at least the reach]`, the samples before x with the newest last; None for zeros.
        seq_idx: int32 or int64 `[B, T]`. A sample reaches only tokens of its own number, and the initial state has
            the first token's. A negative number marks padding, which gives zeros.

    Returns:
        y, and the newest samples `[B, C, reach]`, with zeros for those of an earlier sequence. Both are differentiable.
    """
    return ops.causal_conv1d.default(x, weight, bias, activation, dilation, initial_state, seq_idx)


def causal_conv1d_update(
    x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str = "none", dilation: int = 1
) -> Tensor:
    """`causal_conv1d` on the next piece of a stream. It has no gradient, and returns y.

    Args:
        x: `[B, C]` for one token, or `[B, C, T]`.
        state: `[B, C, at least the reach]`, with the newest sample last. x is shifted into it, in place.
    """
    return ops.causal_conv1d_update.default(x, state, weight, bias, activation, dilation)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, bias, ctx.activation, ctx.dilation, initial_state, seq_idx = inputs
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(x, weight, bias, initial_state, seq_idx)


def _backward(ctx: Any, grad: Tensor | None, grad_state: Tensor | None) -> tuple[Tensor | None, ...]:
    x, weight, bias, initial_state, seq_idx = ctx.saved_tensors
    if torch.is_grad_enabled():
        inputs = x, weight, bias, ctx.activation, ctx.dilation, initial_state, seq_idx
        return differentiate_reference(reference.causal_conv1d, inputs, [grad, grad_state], ctx.needs_input_grad)
    grad = x.new_zeros(x.shape[0], weight.shape[0], x.shape[2]) if grad is None else grad
    options = ctx.activation, ctx.dilation, initial_state, seq_idx, any(ctx.needs_input_grad[1:3])
    found = ops._causal_conv1d_backward.default(grad, grad_state, x, weight, bias, *options)
    return tuple(found[min(i, 3)] if needed else None for i, needed in enumerate(ctx.needs_input_grad))


gradient(ops.causal_conv1d.default, _save, _backward)
for _op in (ops.causal_conv1d, ops.causal_conv1d_update):
    autocast(_op.default, lower=("x", "weight", "bias"))
