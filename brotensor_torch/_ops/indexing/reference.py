from collections.abc import Sequence

import torch
from torch import Tensor

from ..reference import require, wide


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


def concat_rows(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts, 0)


def concat_batched_rows(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts, -1)


def concat_nchw_channels(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts, 1)


def split_rows(x: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    return [part.clone() for part in x.split_with_sizes(sizes)]


def copy_d2d(src: Tensor, src_offset: int, dst: Tensor, dst_offset: int, count: int) -> None:
    copy_d2d_strided(src, src_offset, 0, dst, dst_offset, 0, count, 1)


def copy_d2d_strided(
    src: Tensor, src_offset: int, src_pitch: int, dst: Tensor, dst_offset: int, dst_pitch: int, width: int, height: int
) -> None:
    row, column = torch.arange(height, device=dst.device)[:, None], torch.arange(width, device=dst.device)
    values = src.flatten()[src_offset + row * src_pitch + column].to(dst.dtype)
    dst.copy_(dst.flatten().index_put((dst_offset + row * dst_pitch + column,), values).view(dst.shape))


def sum_rows(x: Tensor) -> Tensor:
    return wide(x).sum(-1)


def sum_cols(x: Tensor) -> Tensor:
    return wide(x).sum(-2)


def argmax_rows(x: Tensor) -> Tensor:
    return x.argmax(-1)


def top_k_rows(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    values, indices = x.sort(dim=-1, descending=True, stable=True)
    return values[..., :k], indices[..., :k]


def rows_count_above(x: Tensor, low: float, high: float) -> Tensor:
    return torch.stack([(x > bound).sum(-1, dtype=torch.int32) for bound in (low, high)], -1)


def masked_mean_pool(x: Tensor, mask: Tensor | None = None) -> Tensor:
    kept = x.new_ones((), dtype=torch.bool) if mask is None else mask
    kept = kept.expand(x.shape[:-1])[..., None]
    return wide(x).where(kept, 0).sum(-2) / kept.sum(-2).clamp(min=1)
