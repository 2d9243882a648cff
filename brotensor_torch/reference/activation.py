import torch
import torch.nn.functional as F
from torch import Tensor

from ._shared import ACTIVATIONS, pull_back, wide


def swiglu(x: Tensor, other: Tensor | None = None) -> Tensor:
    a, b = x.tensor_split(2, -1) if other is None else (x, other)
    return F.silu(wide(a)) * wide(b)


def _swiglu_backward(grad: Tensor, x: Tensor, other: Tensor | None) -> tuple[Tensor, Tensor]:
    a, b = wide(x).tensor_split(2, -1) if other is None else (wide(x), wide(other))
    grad_a, grad_b = pull_back(F.silu, a, wide(grad) * b), wide(grad) * F.silu(a)
    return (torch.cat([grad_a, grad_b], -1), x.new_empty(0)) if other is None else (grad_a, grad_b)


def _activation_backward(grad: Tensor, x: Tensor, activation: str, order: int) -> Tensor:
    def slope(t: Tensor) -> Tensor:
        return pull_back(ACTIVATIONS[activation], t, torch.ones_like(t))

    return pull_back(ACTIVATIONS[activation] if order == 1 else slope, wide(x), wide(grad))
