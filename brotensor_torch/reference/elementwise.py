import builtins
import math

import torch
from torch import Tensor

from ._shared import bounded, wide


def scale(x: Tensor, factor: float) -> Tensor:
    return wide(x) * factor


def scale_(x: Tensor, factor: float) -> None:
    x.copy_(scale(x, factor))


def clamp(x: Tensor, min: float | None = None, max: float | None = None) -> Tensor:
    return bounded(wide(x), min, max)


def clamp_(x: Tensor, min: float | None = None, max: float | None = None) -> None:
    x.copy_(clamp(x, min, max))


def axpby(x: Tensor, y: Tensor, a: float, b: float) -> Tensor:
    return a * wide(x) + b * wide(y)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)


def log(x: Tensor) -> Tensor:
    return wide(x).log()


def exp(x: Tensor) -> Tensor:
    return wide(x).exp()


def round(x: Tensor) -> Tensor:
    if x.requires_grad and torch.is_grad_enabled():
        return wide(x).detach().round() + (x - x.detach())
    return wide(x).round()


def sin(x: Tensor) -> Tensor:
    return wide(x).sin()


def cos(x: Tensor) -> Tensor:
    return wide(x).cos()


def rsqrt(x: Tensor) -> Tensor:
    return wide(x).rsqrt()


def _comparable(value: float, x: Tensor) -> float:
    """The number as torch compares it with x. Inductor would not round it to a half dtype."""
    if x.dtype.itemsize > 2 or not math.isfinite(value):
        return value
    info = torch.finfo(x.dtype)
    unit = info.eps * max(math.ldexp(0.5, math.frexp(value)[1]), info.smallest_normal)
    rounded = builtins.round(value / unit) * unit
    return rounded if abs(rounded) <= info.max else math.copysign(math.inf, value)


def threshold_u8(x: Tensor, threshold: float) -> Tensor:
    return (wide(x) > _comparable(threshold, x)).to(torch.uint8)


def _elementwise_backward(
    grad: Tensor, x: Tensor, function: str, order: int, min: float | None = None, max: float | None = None
) -> Tensor:
    if function == "clamp":
        low, high = _comparable(-math.inf if min is None else min, x), _comparable(math.inf if max is None else max, x)
        passes = (wide(x) >= low) & (wide(x) <= high)
        return torch.where(passes, grad, 0) if order == 1 else torch.zeros_like(grad)
    grad, x = wide(grad), wide(x)
    if function == "rsqrt":
        return grad * (-0.5 * x.rsqrt() ** 3 if order == 1 else 0.75 * x.rsqrt() ** 5)
    if function == "sin":
        return grad * (x.cos() if order == 1 else -x.sin())
    return grad * -(x.sin() if order == 1 else x.cos())
