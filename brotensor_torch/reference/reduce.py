import torch
from torch import Tensor

from ._shared import wide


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
