import torch
from torch import Tensor

from ._shared import require, wide


def kv_cache_append(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, start: Tensor) -> None:
    batch, length = k.shape[:2]
    require((start >= 0) & (start + length <= k_cache.shape[1]), "kv_cache_append: start must leave room in the cache")
    rows = start.to(k.device).expand(batch)[:, None] + torch.arange(length, device=k.device)
    sequences = torch.arange(batch, device=k.device)[:, None]
    k_cache[sequences, rows] = k.to(k_cache.dtype)
    v_cache[sequences, rows] = v.to(v_cache.dtype)


def flash_attention_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor,
    key_mask: Tensor | None = None,
    window: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
) -> Tensor:
    batch, queries, heads, size = q.shape
    _, capacity, kv_heads, _ = k_cache.shape
    require((lengths >= 0) & (lengths <= capacity), "flash_attention_decode: lengths must fit in the cache")
    position = lengths.to(q.device).expand(batch)[:, None] - queries + torch.arange(queries, device=q.device)
    behind = position[:, :, None] - torch.arange(capacity, device=q.device)
    keep = (behind >= 0) & (behind < (window or capacity))
    if key_mask is not None:
        keep = keep & key_mask[:, None]

    unseen = ~keep.any(1)[:, :, None, None]
    k, v = (wide(t).masked_fill(unseen, 0).repeat_interleave(heads // kv_heads, 2) for t in (k_cache, v_cache))
    scores = torch.einsum("bqhd,bkhd->bhqk", wide(q), k) * (size**-0.5 if scale is None else scale)
    if softcap > 0:
        scores = softcap * torch.tanh(scores / softcap)
    weights = scores.masked_fill(~keep[:, None], -torch.inf).softmax(-1).masked_fill(~keep[:, None], 0)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v)
