"""Gathering and scattering rows.

Here a row is an entry of dimension 0, and indices are int32 or int64.
"""

from typing import Any

import torch
from torch import Tensor

from ..._runtime.library import gradient, ops
from ..gradients import where_kept

__all__ = ["embedding_lookup", "gather_rows", "scatter_rows", "scatter_rows_", "scatter_rows_add", "scatter_rows_add_"]


def embedding_lookup(table: Tensor, indices: Tensor) -> Tensor:
    """The rows of a table that `indices` names, as `F.embedding` gives them.

    The gradient of a repeated index is summed in float32, in a fixed order, and rounded once.

    Args:
        table: `[entries, width]`.
        indices: int32 or int64, of any shape, each from 0 to `entries - 1`.

    Returns:
        `[*indices.shape, width]`.
    """
    return ops.embedding_lookup.default(table, indices)


def gather_rows(x: Tensor, indices: Tensor) -> Tensor:
    """`x.index_select(0, indices)`, for a vector of indices, with `embedding_lookup`'s gradient."""
    return ops.gather_rows.default(x, indices)


def scatter_rows(x: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
    """`x.index_copy(0, indices, rows)`. Of rows with the same index the last stays, and it alone gets a gradient."""
    return ops.scatter_rows.default(x, indices, rows)


def scatter_rows_add(x: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
    """`x.index_add(0, indices, rows)`. Rows with the same index are added in float32, and rounded once."""
    return ops.scatter_rows_add.default(x, indices, rows)


def scatter_rows_(x: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
    """`scatter_rows` in place, with no gradient. Returns x."""
    ops.scatter_rows_.default(x, indices, rows)
    return x


def scatter_rows_add_(x: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
    """`scatter_rows_add` in place, with no gradient. Returns x."""
    ops.scatter_rows_add_.default(x, indices, rows)
    return x


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.shape = inputs[0].shape
    ctx.save_for_backward(inputs[1])


def _scatter_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    indices, grad_x, grad_rows = ctx.saved_tensors[0].reshape(-1).long(), None, None
    if ctx.needs_input_grad[0]:
        grad_x = ops.scatter_rows.default(
            grad, indices, grad.new_zeros(ctx.shape[1:]).expand(indices.shape[0], *ctx.shape[1:])
        )
    if ctx.needs_input_grad[2]:
        places = torch.arange(indices.shape[0], dtype=torch.int32, device=grad.device)
        stayed = places.new_zeros(ctx.shape[0]).scatter_reduce(0, indices, places, "amax")[indices] == places
        grad_rows = where_kept(ops.gather_rows(grad, indices), stayed[(..., *[None] * (grad.dim() - 1))])
    return grad_x, None, grad_rows


gradient(ops.scatter_rows.default, _save, _scatter_backward)
