from torch import Tensor

from ..reference import ACTIVATIONS, wide


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str = "none") -> Tensor:
    return _linear_forward(x, weight, bias, activation)[0]


def _linear_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, unrounded: bool = False
) -> tuple[Tensor, Tensor]:
    pre = wide(x) @ wide(weight).T + (0 if bias is None else wide(bias))
    return ACTIVATIONS[activation](pre), x.new_empty(0) if activation == "none" else pre


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return wide(a) @ wide(b)


def lora_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    down: Tensor,
    up: Tensor,
    scale: float = 1.0,
    gate: Tensor | None = None,
) -> Tensor:
    return linear(x, weight, bias) + scale * linear(linear(x, down) * (1 if gate is None else wide(gate)), up)
