"""The same values, laid out in other ways. What lies between and around them is poison."""

from collections.abc import Callable

import torch
from torch import Tensor


def _poison(like: Tensor, shape: list[int]) -> Tensor:
    value = torch.nan if like.is_floating_point() else True if like.dtype == torch.bool else torch.iinfo(like.dtype).max
    return torch.full(shape, value, dtype=like.dtype, device=like.device)


def transposed(t: Tensor) -> Tensor:
    backwards = list(range(t.dim()))[::-1]
    return _poison(t, list(t.shape[::-1])).permute(backwards).copy_(t)


def heads_first(t: Tensor) -> Tensor:
    """The last dimension stays dense, as in a cache stored [B, H, L, D]."""
    return t.transpose(-2, -3).contiguous().transpose(-2, -3) if t.dim() > 2 else t.clone()


def offset(t: Tensor) -> Tensor:
    """Contiguous, and one element off any alignment."""
    return _poison(t, [t.numel() + 2])[1:-1].view(t.shape).copy_(t)


def padded(t: Tensor) -> Tensor:
    return _poison(t, [size + 3 for size in t.shape])[tuple(slice(1, -2) for _ in t.shape)].copy_(t)


def stepped(t: Tensor) -> Tensor:
    return _poison(t, [*t.shape, 2])[..., 1].copy_(t)


def broadcast(t: Tensor) -> Tensor:
    """The one layout that changes the values: the first slice, repeated with a stride of 0."""
    return t[:1].expand(t.shape) if t.dim() and t.is_floating_point() else t.clone()


LAYOUTS: tuple[Callable[[Tensor], Tensor], ...] = (transposed, heads_first, offset, padded, stepped, broadcast)
