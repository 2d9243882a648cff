from collections.abc import Sequence

import torch
from torch import Tensor

from ..norm.reference import rms_norm
from ..quant.reference import gguf_dequantize
from ..reference import ACTIVATIONS, bounded, require, wide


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
    qtype: str = "float",
    scales: Tensor | None = None,
    int8_activations: bool = False,
) -> Tensor:
    update = linear(linear(x, down) * (1 if gate is None else wide(gate)), up)
    return linear(x, expanded(weight, qtype, scales).to(update.dtype), bias) + scale * update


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


def _choices(experts: Tensor, count: int, like: Tensor) -> Tensor:
    """One-hot, `[T, K, E]`."""
    require((experts >= 0) & (experts <= count), "moe_experts: experts must be from 0 to the number of experts")
    return (experts[..., None] == torch.arange(count, device=experts.device)).to(like.dtype)


def _grouped_linear(
    x: Tensor,
    experts: Tensor,
    weight: Tensor,
    qtype: str = "float",
    scales: Tensor | None = None,
    bias: Tensor | None = None,
    transposed: bool = False,
) -> Tensor:
    """Every expert takes every row, so that no shape depends on the choices."""
    x = wide(x)
    chosen, matrices = _choices(experts, len(weight), x).bool(), expanded(weight, qtype, scales).to(x.dtype)
    matrices = matrices.mT if transposed else matrices
    y = x.new_zeros(*experts.shape, matrices.shape[1])
    for e, matrix in enumerate(matrices):
        y = torch.where(chosen[..., e, None], linear(x, matrix, None if bias is None else bias[e]), y)
    return y


def _grouped_outer(a: Tensor, b: Tensor, experts: Tensor, count: int, unrounded: bool) -> Tensor:
    return torch.einsum("tke,tkr,tkc->erc", _choices(experts, count, wide(a)), wide(a), wide(b))


def moe_experts(
    x: Tensor,
    experts: Tensor,
    routing: Tensor,
    up: Tensor,
    down: Tensor,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str = "silu",
    gating: str = "halves",
    limit: float | None = None,
    up_offset: float = 0.0,
    up_qtype: str = "float",
    down_qtype: str = "float",
    up_scales: Tensor | None = None,
    down_scales: Tensor | None = None,
    int8_activations: bool = False,
) -> Tensor:
    z = _grouped_linear(x[:, None].expand(-1, experts.shape[1], -1), experts, up, up_qtype, up_scales, up_bias)
    if gating == "none":
        inner = z.relu().square() if activation == "relu2" else ACTIVATIONS[activation](z)
    else:
        gate, value = z.tensor_split(2, -1) if gating == "halves" else (z[..., ::2], z[..., 1::2])
        if limit is not None:
            gate, value = bounded(gate, None, limit), bounded(value, -limit, limit)
        inner = ACTIVATIONS[activation](gate) * (value + up_offset)
    return (_grouped_linear(inner, experts, down, down_qtype, down_scales, down_bias) * wide(routing)[..., None]).sum(1)
