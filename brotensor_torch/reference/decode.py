import torch
from torch import Tensor

from ._shared import require
from .attention import _Call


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
    lookahead: int = 0,
    alibi_slopes: Tensor | None = None,
) -> Tensor:
    require((lengths >= 0) & (lengths <= k_cache.shape[1]), "flash_attention_decode: lengths must fit in the cache")
    call = _Call(q, k_cache, v_cache, None if key_mask is None else key_mask[:, None, None], lengths=lengths)
    return call._replace(
        window_left=window - 1, window_right=lookahead, scale=scale, softcap=softcap, alibi_slopes=alibi_slopes
    ).forward()[0]
