"""Activations and gated units."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._runtime.library import autocast, fusible, gradient, ops
from ..gradients import derivatives_through
from . import reference

__all__ = [
    "elu",
    "geglu",
    "geglu_exact",
    "gelu",
    "gelu_exact",
    "leaky_relu",
    "quick_gelu",
    "relu",
    "sigmoid",
    "silu",
    "swiglu",
    "tanh",
]


def relu(x: Tensor) -> Tensor:
    """`max(x, 0)`. NaN stays NaN."""
    return ops.relu.default(x)


def tanh(x: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return ops.tanh.default(x)


def sigmoid(x: Tensor) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return ops.sigmoid.default(x)


def silu(x: Tensor) -> Tensor:
    """`x * sigmoid(x)`."""
    return ops.silu.default(x)


def gelu(x: Tensor) -> Tensor:
    """The tanh form of GELU, `F.gelu(x, approximate="tanh")`. What `F.gelu` does by default is `gelu_exact`."""
    return ops.gelu.default(x)


def gelu_exact(x: Tensor) -> Tensor:
    """x times the standard normal distribution function of x, as `F.gelu(x)`."""
    return ops.gelu_exact.default(x)


def quick_gelu(x: Tensor) -> Tensor:
    """`x * sigmoid(1.702 * x)`, CLIP's activation."""
    return ops.quick_gelu.default(x)


def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    """x where it is positive, and else `alpha * (exp(x) - 1)`."""
    return ops.elu.default(x, alpha)


def leaky_relu(x: Tensor, negative_slope: float = 0.01) -> Tensor:
    """x where it is positive, and else `negative_slope * x`."""
    return ops.leaky_relu.default(x, negative_slope)


def swiglu(x: Tensor, other: Tensor | None = None) -> Tensor:
    """`silu(x) * other`, or with one tensor `silu(a) * b`, where a and b are the halves of its last dimension.

    Args:
        x: of any shape; alone, `[..., 2 * width]`.
        other: of x's shape.
    """
    return ops.swiglu.default(x, other)


def geglu(x: Tensor, other: Tensor | None = None) -> Tensor:
    """`gelu(x) * other`, or with one tensor `a * gelu(b)`: unlike in `swiglu`, its second half is activated.

    The GELU is the tanh form, and the shapes are as for `swiglu`.
    """
    return ops.geglu.default(x, other)


def geglu_exact(x: Tensor, other: Tensor | None = None) -> Tensor:
    """`geglu` with `gelu_exact`. With one tensor it is what diffusers' GEGLU does after its projection."""
    return ops.geglu_exact.default(x, other)


def _save_gated(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _gated_backward(name: str, options: tuple[Any, ...], ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
    x, other = ctx.saved_tensors
    # If a second derivative is coming, this is left to autograd.
    backward = getattr(reference, name) if torch.is_grad_enabled() else getattr(ops, name).default
    grad_x, grad_other = backward(grad, x, other, *options)
    return grad_x, None if other is None else grad_other


derivatives_through(ops._activation_backward.default)

gradient(ops.swiglu.default, _save_gated, partial(_gated_backward, "_swiglu_backward", ()))
gradient(ops.geglu.default, _save_gated, partial(_gated_backward, "_geglu_backward", (False,)))
gradient(ops.geglu_exact.default, _save_gated, partial(_gated_backward, "_geglu_backward", (True,)))
for _gated in (ops.swiglu, ops.geglu, ops.geglu_exact):
    autocast(_gated.default, promote=("x", "other"))

fusible(*__all__, "_activation_backward", "_swiglu_backward", "_geglu_backward")
