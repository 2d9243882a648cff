import torch
from torch import Tensor

from ._shared import wide


def rope_apply(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    pairs = cos.shape[-1]
    cos, sin = wide(cos).unsqueeze(-2), wide(sin).unsqueeze(-2)
    turning, rest = wide(x).tensor_split([2 * pairs], -1)
    a, b = (turning[..., 0::2], turning[..., 1::2]) if interleaved else turning.tensor_split(2, -1)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2)
    return torch.cat([turned.flatten(-2), rest], -1)
