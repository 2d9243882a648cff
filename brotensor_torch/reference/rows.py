import torch
from torch import Tensor

from ._shared import require, wide


def embedding_lookup(table: Tensor, indices: Tensor) -> Tensor:
    require((indices >= 0) & (indices < len(table)), "embedding_lookup: indices must name rows of the table")
    return table[indices.reshape(-1)].reshape(*indices.shape, table.shape[1])


def _embedding_backward(grad: Tensor, indices: Tensor, entries: int) -> Tensor:
    rows = wide(grad).reshape(indices.numel(), grad.shape[-1])
    return rows.new_zeros(entries, grad.shape[-1]).index_add(0, indices.reshape(-1), rows)


def _named(op: str, x: Tensor, indices: Tensor) -> Tensor:
    require((indices >= 0) & (indices < len(x)), f"{op}: indices must name rows of the table")
    return indices.reshape(-1).long()


def gather_rows(x: Tensor, indices: Tensor) -> Tensor:
    return x.index_select(0, _named("gather_rows", x, indices))


def scatter_rows(x: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
    indices = _named("scatter_rows", x, indices)
    places = torch.arange(len(x) + len(rows), device=x.device)
    return torch.cat([wide(x), wide(rows)])[places[: len(x)].scatter_reduce(0, indices, places[len(x) :], "amax")]


def scatter_rows_add(x: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
    return wide(x).index_add(0, _named("scatter_rows_add", x, indices), rows.to(wide(x).dtype))


def scatter_rows_(x: Tensor, indices: Tensor, rows: Tensor) -> None:
    x.copy_(scatter_rows(x, indices, rows))


def scatter_rows_add_(x: Tensor, indices: Tensor, rows: Tensor) -> None:
    x.copy_(scatter_rows_add(x, indices, rows))
