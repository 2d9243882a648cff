from collections.abc import Sequence

import torch
from torch import Tensor

from ..norm.reference import rms_norm
from ..quant.reference import gguf_dequantize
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


def expanded(weight: Tensor, qtype: str, scales: Tensor | None) -> Tensor:
    """The values of a float, int8 or GGUF weight."""
    if scales is not None:
        return weight * wide(scales)[..., None]
    return wide(weight) if qtype == "float" else gguf_dequantize(weight, qtype)


def fused_linear(
    x: Tensor,
    weights: Sequence[Tensor],
    qtypes: str,
    scales: Sequence[Tensor | None],
    biases: Sequence[Tensor | None],
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    activation: str = "none",
    gated: bool = False,
    residual: Tensor | None = None,
    int8_activations: bool = False,
) -> Tensor:
    x = wide(x) if norm_weight is None else rms_norm(x, norm_weight, eps, weight_offset)
    matrices = [expanded(*part).to(x.dtype) for part in zip(weights, qtypes.split(" "), scales, strict=True)]
    y = torch.cat([linear(x, matrix, bias) for matrix, bias in zip(matrices, biases, strict=True)], -1)
    if gated:
        gate, up = y.tensor_split(2, -1)
        y = ACTIVATIONS[activation](gate) * up
    else:
        y = ACTIVATIONS[activation](y)
    return y if residual is None else y + wide(residual)
