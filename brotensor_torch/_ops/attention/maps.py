"""Attention maps and masks."""

import torch
from torch import Tensor

from ..._runtime.autograd import Saved
from ..._runtime.family import Family
from ..._runtime.library import ops
from ..._runtime.records import OURS, Backward
from ..arguments import as_count
from ..gradients import wide_dtype

__all__ = ["attention_token_moments", "build_causal_mask_row", "build_slot_mask"]

family = Family(__name__)


def attention_token_moments(attention_map: Tensor, grid_h: int, grid_w: int) -> tuple[Tensor, Tensor]:
    """How much attention each key gets from a grid of queries, and where from. Twice differentiable.

    Args:
        attention_map: `[B, grid_h * grid_w, Lk]`, as from `cross_attention_with_map`.

    Returns:
        The mass `[B, Lk]`, and the (y, x) centroid `[B, Lk, 2]` in cells, which is 0 where the mass is.
    """
    return ops.attention_token_moments.default(attention_map, grid_h, grid_w)


def build_slot_mask(x: Tensor, offset: int, count: int, stride: int) -> Tensor:
    """Bool `[count]`: `x.flatten()[offset + i * stride] > 0.5`. An index outside x is an error."""
    return ops.build_slot_mask.default(x, offset, count, stride)


def build_causal_mask_row(position: Tensor | int, length: int) -> Tensor:
    """`arange(length) <= position`, on the position's device.

    Args:
        position: one integer, or `[..., 1]` for a row each.
        length: of a row.

    Returns:
        Bool `[length]` or `[..., length]`.
    """
    return ops.build_causal_mask_row.default(as_count(position), length)


def _moments_backward(saved: Saved, grad_mass: Tensor, grad_centroid: Tensor) -> Tensor:
    wide = wide_dtype(grad_mass)
    mass, centroid = saved.mass.to(wide), saved.centroid.to(wide)
    # A centroid moves by (cell - centroid) / mass for each unit of attention from a cell.
    per_mass = grad_centroid / mass.masked_fill(mass == 0, torch.inf)[..., None]
    y, x = (
        (torch.arange(size, dtype=wide, device=mass.device)[:, None] - centroid[:, None, :, axis])
        * per_mass[:, None, :, axis]
        for axis, size in enumerate((saved.grid_h, saved.grid_w))
    )
    return ((y + grad_mass[:, None])[:, :, None] + x[:, None]).flatten(1, 2)


family.declare(
    "attention_token_moments",
    cpu=OURS,
    gpu=OURS,
    gradient=Backward(
        ("attention_map",),
        _moments_backward,
        saves=("mass", "centroid"),
        results=("mass", "centroid"),
        materialize_grads=True,
        twice=True,
    ),
)
family.declare("build_slot_mask", "build_causal_mask_row", cpu=OURS, gpu=OURS)
