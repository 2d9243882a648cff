from torch import Tensor

from ._shared import wide
from .linear import linear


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
