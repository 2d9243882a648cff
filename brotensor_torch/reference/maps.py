import torch
from torch import Tensor

from ._shared import wide


def attention_token_moments(attention_map: Tensor, grid_h: int, grid_w: int) -> tuple[Tensor, Tensor]:
    weights = wide(attention_map)
    cells = torch.cartesian_prod(*(torch.arange(size, device=weights.device) for size in (grid_h, grid_w)))
    mass = weights.sum(1)
    return mass, weights.mT @ cells.to(weights.dtype) / mass.masked_fill(mass == 0, torch.inf)[..., None]


def build_slot_mask(x: Tensor, offset: int, count: int, stride: int) -> Tensor:
    return x.flatten()[offset + stride * torch.arange(count, device=x.device)] > 0.5


def build_causal_mask_row(position: Tensor, length: int) -> Tensor:
    return torch.arange(length, device=position.device) <= position
