"""Elementwise functions."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._runtime.autograd import Grads, Saved
from ..._runtime.family import Family
from ..._runtime.library import ops
from ..._runtime.records import FLOATS, INTEGERS, OURS, Backward, promote
from ..gradients import next_derivative, scaled_gradient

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

family = Family(__name__)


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


def _declare(name: str, backward: Callable[[Saved, Tensor], Tensor], saves: tuple[str, ...] = (), **facts: Any) -> None:
    gradient = Backward(("x",), backward, saves=saves, twice=True)
    family.declare(name, cpu=OURS, gpu=OURS, gradient=gradient, fusible=True, **facts)


def _function_backward(name: str, saved: Saved, grad: Tensor) -> Tensor:
    return ops._elementwise_backward.default(grad, saved.x, name, 1)


def _clamp_backward(saved: Saved, grad: Tensor) -> Tensor:
    return ops._elementwise_backward.default(grad, saved.x, "clamp", 1, saved.min, saved.max)


def _axpby_backward(saved: Saved, grad: Tensor) -> Grads:
    return {"x": scaled_gradient(saved, "x", grad, saved.a), "y": scaled_gradient(saved, "y", grad, saved.b)}


_declare("scale", lambda saved, grad: ops.scale.default(grad, saved.factor))
_declare("cast", lambda saved, grad: ops.cast.default(grad, saved.dtype_of("x")), dtypes=FLOATS + INTEGERS)
_declare("round", lambda saved, grad: grad)
_declare("log", lambda saved, grad: ops.div.Tensor(grad, saved.x), saves=("x",))
_declare("exp", lambda saved, grad: ops.mul.Tensor(grad, saved.result), saves=("result",))
_declare("clamp", _clamp_backward, saves=("x",))
for _name in ("sin", "cos", "rsqrt"):
    _declare(_name, partial(_function_backward, _name), saves=("x",))
family.declare(
    "axpby",
    cpu=OURS,
    gpu=OURS,
    gradient=Backward(("x", "y"), _axpby_backward, twice=True),
    autocast=promote("x", "y"),
    fusible=True,
)
family.declare("scale_", "clamp_", "threshold_u8", cpu=OURS, gpu=OURS, fusible=True)
family.declare("_elementwise_backward", cpu=OURS, gpu=OURS, gradient=next_derivative("function"), fusible=True)
