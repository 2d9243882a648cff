"""Attention maps and masks."""

from typing import Any

import torch
from torch import Tensor

from ..._runtime.library import gradient, ops
from ..arguments import as_count
from ..gradients import wide_dtype

__all__ = ["attention_token_moments", "build_causal_mask_row", "build_slot_mask"]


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


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, ctx.grid_h, ctx.grid_w = inputs
    ctx.save_for_backward(*output)


def _backward(ctx: Any, grad_mass: Tensor, grad_centroid: Tensor) -> tuple[Tensor | None, ...]:
    wide = wide_dtype(grad_mass)
    mass, centroid = (t.to(wide) for t in ctx.saved_tensors)
    # A centroid moves by (cell - centroid) / mass for each unit of attention from a cell.
    pull = grad_centroid / mass.masked_fill(mass == 0, torch.inf)[..., None]
    y, x = (
        (torch.arange(size, dtype=wide, device=mass.device)[:, None] - centroid[:, None, :, axis])
        * pull[:, None, :, axis]
        for axis, size in enumerate((ctx.grid_h, ctx.grid_w))
    )
    return ((y + grad_mass[:, None])[:, :, None] + x[:, None]).flatten(1, 2), None, None


gradient(ops.attention_token_moments.default, _save, _backward)
