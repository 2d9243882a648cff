"""Causal convolution."""

import torch
from torch import Tensor

from ..._runtime.autograd import Grads, Saved, differentiate_reference
from ..._runtime.family import Family
from ..._runtime.library import ops
from ..._runtime.records import ATEN, OURS, Backward, Call, lower
from ..conv import conv

__all__ = ["causal_conv1d", "causal_conv1d_update"]

family = Family(__name__)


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


_WITH_GRADIENTS = "x", "weight", "bias", "initial_state"


def _backward(saved: Saved, grad: Tensor | None, grad_state: Tensor | None) -> Grads:
    if torch.is_grad_enabled():
        return differentiate_reference(saved, grad, grad_state)
    if grad is None:
        batch, _, length = saved.x.shape
        grad = saved.x.new_zeros(batch, saved.weight.shape[0], length)
    found = ops._causal_conv1d_backward.default(grad, grad_state, *saved.arguments(), saved.needs("weight", "bias"))
    return dict(zip(_WITH_GRADIENTS, found, strict=True))


def _multiply_adds(call: Call) -> int:
    return conv.multiply_adds(call.weight, call.result)


family.declare(
    "causal_conv1d",
    cpu=OURS | ATEN,
    gpu=OURS | ATEN,
    gradient=Backward(_WITH_GRADIENTS, _backward, saves="inputs", results=("y", "state"), twice=True),
    autocast=lower("x", "weight", "bias"),
    multiply_adds=_multiply_adds,
)
family.declare(
    "causal_conv1d_update",
    cpu=OURS | ATEN,
    gpu=OURS | ATEN,
    autocast=lower("x", "weight", "bias"),
    multiply_adds=_multiply_adds,
)
family.declare(
    "_causal_conv1d_backward",
    cpu=OURS | ATEN,
    gpu=OURS | ATEN,
    multiply_adds=lambda call: conv.multiply_adds(call.weight, call.grad) * (1 + call.filter_grads),
)
