"""Gathering and scattering rows.

Here a row is an entry of dimension 0, and indices are int32 or int64.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._runtime.autograd import Grads, Saved
from ..._runtime.family import Family
from ..._runtime.library import ops
from ..._runtime.records import ATEN, OURS, Backward
from ..gradients import where_kept

__all__ = ["embedding_lookup", "gather_rows", "scatter_rows", "scatter_rows_", "scatter_rows_add", "scatter_rows_add_"]

family = Family(__name__)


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


def _lookup_backward(saved: Saved, grad: Tensor) -> Tensor:
    return ops._embedding_backward.default(grad, saved.indices, saved.shape_of("table")[0])


def _lookup_double_backward(saved: Saved, outer: Tensor) -> Tensor:
    return ops.embedding_lookup.default(outer, saved.indices)


def _gather_backward(saved: Saved, grad: Tensor) -> Tensor:
    shape = saved.shape_of("x")
    if len(shape) == 2 and saved.indices.dim() == 1:
        return ops._embedding_backward.default(grad, saved.indices, shape[0])
    rows = grad.unsqueeze(-1).flatten(1)
    return ops._embedding_backward.default(rows, saved.indices.reshape(-1), shape[0]).view(shape)


def _scatter_backward(saved: Saved, grad: Tensor) -> Grads:
    indices, (entries, *row_shape) = saved.indices.reshape(-1).long(), saved.shape_of("x")
    found: Grads = {}
    if saved.needs("x"):
        zeros = grad.new_zeros(row_shape).expand(indices.shape[0], *row_shape)
        found["x"] = ops.scatter_rows.default(grad, indices, zeros)
    if saved.needs("rows"):
        places = torch.arange(indices.shape[0], dtype=torch.int32, device=grad.device)
        is_last = places.new_zeros(entries).scatter_reduce(0, indices, places, "amax")[indices] == places
        found["rows"] = where_kept(ops.gather_rows(grad, indices), is_last[(..., *(None for _ in row_shape))])
    return found


def _scatter_add_backward(saved: Saved, grad: Tensor) -> Grads:
    return {"x": grad, "rows": ops.gather_rows.default(grad, saved.indices) if saved.needs("rows") else None}


def _gradient(backward: Callable[..., Any], *of: str) -> Backward:
    return Backward(of, backward, saves=("indices",), twice=True)


family.declare("embedding_lookup", cpu=OURS, gpu=OURS, gradient=_gradient(_lookup_backward, "table"))
family.declare("gather_rows", cpu=OURS, gpu=OURS, gradient=_gradient(_gather_backward, "x"))
# ATen sorts the indices of these.
family.declare("scatter_rows", cpu=OURS, gpu=OURS | ATEN, gradient=_gradient(_scatter_backward, "x", "rows"))
family.declare("scatter_rows_", cpu=OURS, gpu=OURS | ATEN)
family.declare(
    "scatter_rows_add", cpu=OURS | ATEN, gpu=OURS | ATEN, gradient=_gradient(_scatter_add_backward, "x", "rows")
)
family.declare("scatter_rows_add_", cpu=OURS | ATEN, gpu=OURS | ATEN)
family.declare(
    "_embedding_backward", cpu=OURS | ATEN, gpu=OURS | ATEN, gradient=_gradient(_lookup_double_backward, "grad")
)
