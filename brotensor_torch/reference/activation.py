"""The derivatives are written out, not taken by autograd, because torch.compile traces them below autograd."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ._shared import ACTIVATIONS, wide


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
