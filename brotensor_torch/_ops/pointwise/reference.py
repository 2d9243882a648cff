"""The derivatives are written out, not taken by autograd, because torch.compile traces them below autograd."""

import builtins
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.func.plain import may_vary
from ..reference import ACTIVATIONS, bounded, wide


def relu(x: Tensor) -> Tensor:
    return wide(x).relu()


def tanh(x: Tensor) -> Tensor:
    return wide(x).tanh()


def sigmoid(x: Tensor) -> Tensor:
    return wide(x).sigmoid()


def silu(x: Tensor) -> Tensor:
    return F.silu(wide(x))


def gelu(x: Tensor) -> Tensor:
    return wide(x) * _gate("gelu", wide(x))


def gelu_exact(x: Tensor) -> Tensor:
    return wide(x) * _gate("gelu_exact", wide(x))


def quick_gelu(x: Tensor) -> Tensor:
    return ACTIVATIONS["quick_gelu"](wide(x))


def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return F.elu(wide(x), alpha)


def leaky_relu(x: Tensor, negative_slope: float = 0.01) -> Tensor:
    return F.leaky_relu(wide(x), negative_slope)


# The smooth activations are x gate(x), and all gates but the exact GELU's are sigmoid(a x + b x^3).
_LOGISTIC = {
    "silu": (1.0, 0.0),
    "quick_gelu": (1.702, 0.0),
    "gelu": (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi)),
}


def _gate(activation: str, x: Tensor) -> Tensor:
    if activation == "gelu_exact":
        return 0.5 + 0.5 * torch.erf(x * math.sqrt(0.5))
    a, b = _LOGISTIC[activation]
    return torch.sigmoid(x * (a + b * x * x) if b else a * x)


def _smooth_derivative(activation: str, order: int, x: Tensor) -> Tensor:
    x = x.clamp(-1000, 1000)  # every gate is flat beyond, where this would be 0 * inf
    gate = _gate(activation, x)
    if activation == "gelu_exact":
        slope = torch.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
        return gate + x * slope if order == 1 else (2 - x * x) * slope
    a, b = _LOGISTIC[activation]
    spread, inner = gate * (1 - gate), a + 3 * b * x * x if b else a
    if order == 1:
        return gate + x * spread * inner
    return spread * (2 * inner + x * ((1 - 2 * gate) * inner * inner + 6 * b * x))


def _activation_backward(grad: Tensor, x: Tensor, activation: str, order: int, parameter: float = 0.0) -> Tensor:
    """For tanh and sigmoid x is the result, and order 2 is the derivative of the slope by that."""
    grad, x, first = wide(grad), wide(x), order == 1
    if activation == "tanh":
        return grad * (1 - x * x if first else -2 * x)
    if activation == "sigmoid":
        return grad * (x * (1 - x) if first else 1 - 2 * x)
    if activation == "elu":
        return torch.where(x > 0, grad if first else 0.0, grad * parameter * x.exp())
    if activation not in ("none", "relu", "leaky_relu"):
        return grad * _smooth_derivative(activation, order, x)
    if not first:
        return torch.zeros_like(grad)
    if activation == "none":
        return grad
    return torch.where(x <= 0, 0, grad) if activation == "relu" else torch.where(x > 0, grad, grad * parameter)


def _gate_and_value(x: Tensor, other: Tensor | None, gate_first: bool) -> tuple[Tensor, Tensor]:
    if other is not None:
        return wide(x), wide(other)
    width = x.shape[-1] // 2
    first, second = wide(x).narrow(-1, 0, width), wide(x).narrow(-1, width, width)
    return (first, second) if gate_first else (second, first)


def swiglu(x: Tensor, other: Tensor | None = None) -> Tensor:
    gate, value = _gate_and_value(x, other, gate_first=True)
    return silu(gate) * value


def geglu(x: Tensor, other: Tensor | None = None) -> Tensor:
    gate, value = _gate_and_value(x, other, gate_first=False)
    return gelu(gate) * value


def geglu_exact(x: Tensor, other: Tensor | None = None) -> Tensor:
    gate, value = _gate_and_value(x, other, gate_first=False)
    return gelu_exact(gate) * value


def _gated_backward(activation: str, grad: Tensor, x: Tensor, other: Tensor | None) -> tuple[Tensor, Tensor]:
    gate_first = activation == "silu"
    gate, value = _gate_and_value(x, other, gate_first)
    grad_gate = wide(grad) * value * _smooth_derivative(activation, 1, gate)
    grad_value = wide(grad) * gate * _gate(activation, gate)
    if other is not None:
        return grad_gate, grad_value
    return torch.cat([grad_gate, grad_value] if gate_first else [grad_value, grad_gate], -1), x.new_empty(0)


def _swiglu_backward(grad: Tensor, x: Tensor, other: Tensor | None) -> tuple[Tensor, Tensor]:
    return _gated_backward("silu", grad, x, other)


def _geglu_backward(grad: Tensor, x: Tensor, other: Tensor | None, exact: bool) -> tuple[Tensor, Tensor]:
    return _gated_backward("gelu_exact" if exact else "gelu", grad, x, other)


def _apply(
    function: Callable[..., Tensor], self: Tensor, other: Any, out: Tensor | None, floating: bool = False, **alpha: Any
) -> Any:
    dtype = torch.result_type(self, other)
    if floating and not dtype.is_floating_point:
        dtype = torch.get_default_dtype()
    if dtype.is_floating_point:
        dtype = torch.promote_types(dtype, torch.float32)
    if alpha and not isinstance(other, Tensor) and dtype.is_floating_point:
        other = other * alpha.pop("alpha")  # torch.compile drops an alpha beside a number
    result = function(self.to(dtype), other.to(dtype) if isinstance(other, Tensor) else other, **alpha)
    if out is None:
        return result
    out.copy_(result)
    return None


def add(self: Tensor, other: Tensor | float, *, alpha: float = 1, out: Tensor | None = None) -> Tensor | None:
    return _apply(torch.add, self, other, out, alpha=alpha)


def sub(self: Tensor, other: Tensor | float, *, alpha: float = 1, out: Tensor | None = None) -> Tensor | None:
    return _apply(torch.sub, self, other, out, alpha=alpha)


def mul(self: Tensor, other: Tensor | float, *, out: Tensor | None = None) -> Tensor | None:
    return _apply(torch.mul, self, other, out)


def div(self: Tensor, other: Tensor | float, *, out: Tensor | None = None) -> Tensor | None:
    return _apply(torch.div, self, other, out, floating=True)


def add_(self: Tensor, other: Tensor | float, *, alpha: float = 1) -> None:
    add(self, other, alpha=alpha, out=self)


def sub_(self: Tensor, other: Tensor | float, *, alpha: float = 1) -> None:
    sub(self, other, alpha=alpha, out=self)


def mul_(self: Tensor, other: Tensor | float) -> None:
    mul(self, other, out=self)


def div_(self: Tensor, other: Tensor | float) -> None:
    div(self, other, out=self)


def _monomial(
    a: Tensor, b: Tensor | None, divisor: Tensor | None, power: int, factor: float, dtype: torch.dtype
) -> Tensor:
    result = a.double() if dtype == torch.float64 else wide(a)
    for _ in range(power):
        result = result / (1 if divisor is None else wide(divisor))
    return (result if b is None else result * wide(b)) * factor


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
    if may_vary(x):
        return wide(x).detach().round() + (x - x.detach()).where(x.isfinite(), 0)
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
