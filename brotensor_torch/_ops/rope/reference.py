import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..reference import require, wide


def rope_apply_perhead(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, inverse: bool = False) -> Tensor:
    cos, sin = wide(cos), -wide(sin) if inverse else wide(sin)
    turning, rest = wide(x).tensor_split([2 * cos.shape[-1]], -1)
    a, b = (turning[..., 0::2], turning[..., 1::2]) if interleaved else turning.tensor_split(2, -1)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2)
    return torch.cat([turned.flatten(-2), rest], -1)


def rope_apply(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, inverse: bool = False) -> Tensor:
    return rope_apply_perhead(x, cos.unsqueeze(-2), sin.unsqueeze(-2), interleaved, inverse)


def rope_apply_mrope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor,
    sections: Sequence[int],
    interleaved: bool = False,
    cycle_axes: bool = False,
    inverse: bool = False,
) -> Tensor:
    require((positions >= 0) & (positions < len(cos)), "rope_apply_mrope: positions must name rows of the table")
    pair = torch.arange(cos.shape[1], device=x.device)
    if cycle_axes:
        axis = (pair % 3).where(pair // 3 < pair.new_tensor(sections)[pair % 3], 0)
    else:
        axis = (pair >= sections[0]).long() + (pair >= sections[0] + sections[1])
    rows = positions.long()[axis].permute(1, 2, 0)
    return rope_apply(x, cos[rows, pair], sin[rows, pair], interleaved, inverse)


def rope(
    x: Tensor, offset: Tensor | None = None, theta: float = 10000.0, interleaved: bool = False, inverse: bool = False
) -> Tensor:
    """The angles are made on the CPU, because not every device has float64."""
    positions = torch.arange(x.shape[1]) + (0 if offset is None else offset.cpu().long().view(-1, 1))
    speeds = theta ** (-torch.arange(0, x.shape[3], 2, dtype=torch.float64) / x.shape[3])
    angles = (positions[..., None] * speeds % math.tau).to(wide(x).dtype).to(x.device)
    return rope_apply(x, angles.cos(), angles.sin(), interleaved, inverse)
