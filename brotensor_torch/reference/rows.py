from torch import Tensor

from ._shared import require, wide


def embedding_lookup(table: Tensor, indices: Tensor) -> Tensor:
    require((indices >= 0) & (indices < len(table)), "embedding_lookup: indices must name rows of the table")
    return table[indices.reshape(-1)].reshape(*indices.shape, table.shape[1])


def _embedding_backward(grad: Tensor, indices: Tensor, entries: int) -> Tensor:
    rows = wide(grad).reshape(indices.numel(), grad.shape[-1])
    return rows.new_zeros(entries, grad.shape[-1]).index_add(0, indices.reshape(-1), rows)
