"""Elementwise functions."""

from typing import Any

import torch
from torch import Tensor

from ..._runtime.library import autocast, fusible, gradient, ops
from ..gradients import derivatives_through, summed_to, wide_dtype

__all__ = [
    "axpby",
    "cast",
    "clamp",
    "clamp_",
    "cos",
    "exp",
    "log",
    "round",
    "rsqrt",
    "scale",
    "scale_",
    "sin",
    "threshold_u8",
]


def scale(x: Tensor, factor: float) -> Tensor:
    """`factor * x`. For a factor that changes from step to step under `torch.compile`, use `mul` with a tensor."""
    return ops.scale.default(x, factor)


def scale_(x: Tensor, factor: float) -> Tensor:
    """`scale` in place, with no gradient. Returns x."""
    ops.scale_.default(x, factor)
    return x


def clamp(x: Tensor, min: float | None = None, max: float | None = None) -> Tensor:
    """x within the bounds, of which one may be None. As in torch, NaN stays NaN, and `max` wins if they cross.

    The gradient passes where `min <= x <= max`.
    """
    return ops.clamp.default(x, min, max)


def clamp_(x: Tensor, min: float | None = None, max: float | None = None) -> Tensor:
    """`clamp` in place, with no gradient. Returns x."""
    ops.clamp_.default(x, min, max)
    return x


def axpby(x: Tensor, y: Tensor, a: float, b: float) -> Tensor:
    """`a * x + b * y` in x's dtype. The two tensors broadcast."""
    return ops.axpby.default(x, y, a, b)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, among the floating and integer dtypes and bool. The result is always a new tensor."""
    return ops.cast.default(x, dtype)


def log(x: Tensor) -> Tensor:
    """The natural logarithm."""
    return ops.log.default(x)


def exp(x: Tensor) -> Tensor:
    """e to the power of x."""
    return ops.exp.default(x)


def round(x: Tensor) -> Tensor:
    """The nearest integer, and of two the even one. The gradient passes straight through, where torch's is zero."""
    return ops.round.default(x)


def sin(x: Tensor) -> Tensor:
    """The sine of x in radians."""
    return ops.sin.default(x)


def cos(x: Tensor) -> Tensor:
    """The cosine of x in radians."""
    return ops.cos.default(x)


def rsqrt(x: Tensor) -> Tensor:
    """`1 / sqrt(x)`."""
    return ops.rsqrt.default(x)


def threshold_u8(x: Tensor, threshold: float) -> Tensor:
    """`x > threshold` as uint8. As in torch, the threshold is first rounded to x's dtype."""
    return ops.threshold_u8.default(x, threshold)


def _save_terms(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, y, a, b = inputs
    ctx.terms = [(x.shape, x.dtype, a), (y.shape, y.dtype, b)]


def _axpby_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    def term(shape: torch.Size, dtype: torch.dtype, factor: float) -> Tensor:
        unrounded = dtype if grad.shape == shape else wide_dtype(grad)
        return summed_to(ops._monomial.default(grad, None, None, 0, factor, unrounded), shape, dtype)

    return *(term(*ctx.terms[i]) if ctx.needs_input_grad[i] else None for i in range(2)), None, None


gradient(ops.axpby.default, _save_terms, _axpby_backward)
derivatives_through(ops._elementwise_backward.default)

autocast(ops.axpby.default, promote=("x", "y"))
fusible(*__all__, "_elementwise_backward")
