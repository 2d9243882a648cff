"""Attention over a cache."""

import math

from torch import Tensor

from ..._runtime.family import Family
from ..._runtime.library import ops
from ..._runtime.records import OURS, Call, lower
from ..arguments import as_count

__all__ = ["flash_attention_decode", "kv_cache_append"]

family = Family(__name__)


def kv_cache_append(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, start: Tensor | int) -> None:
    """Writes new keys and values into the caches, in place, from row `start` on.

    Rows that do not fit are an error. Values are converted if one side is float32 and the other half.
    Under `torch.compile` with dynamic shapes, give each layer caches of its own, not slices of one tensor.

    Args:
        k: `[B, L, Hk, D]`.
        v: `[B, L, Hk, Dv]`.
        k_cache: `[B, Lmax, Hk, D]`.
        v_cache: `[B, Lmax, Hk, Dv]`, of k_cache's dtype.
        start: each sequence's length so far, left padding included: `[B]`, or one for all. It is not changed.
    """
    ops.kv_cache_append.default(k, v, k_cache, v_cache, as_count(start))


def flash_attention_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor | int,
    key_mask: Tensor | None = None,
    window: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    lookahead: int = 0,
    alibi_slopes: Tensor | None = None,
) -> Tensor:
    """Causal attention of the newest Lq tokens over a cache that already holds them, for prefill and for decode.

    Query i stands at position `lengths - Lq + i`, and sees the keys up to there. Query head h reads key head
    `h // (H / Hk)`. Keys past the length or masked out may hold NaN, and a query that sees no key gives zeros.
    There is no gradient. Autocast casts q alone: a cache is never copied.

    Args:
        q: `[B, Lq, H, D]`, with D up to 256.
        k_cache: `[B, Lmax, Hk, D]`.
        v_cache: `[B, Lmax, Hk, Dv]`, of k_cache's dtype, with Dv up to 256.
        lengths: the rows in use, `start + Lq` after `kv_cache_append`: `[B]`, or one for all.
        key_mask: bool `[B, Lmax]`, True to keep.
        window: of the keys up to its own, a query sees only the last this many; 0 for all.
        scale: of the dot products; `D ** -0.5` by default.
        softcap: if positive, a score becomes `softcap * tanh(score / softcap)`.
        lookahead: a query also sees this many keys after its own; -1 for all up to the length.
        alibi_slopes: float32 `[H]` or `[B, H]`. A score loses its head's slope times the distance to the key.

    Returns:
        `[B, Lq, H, Dv]`.
    """
    return ops.flash_attention_decode.default(
        q, k_cache, v_cache, as_count(lengths), key_mask, window, scale, softcap, lookahead, alibi_slopes
    )


def _multiply_adds(call: Call) -> int:
    """The whole cache counts, as it does under a mask."""
    return math.prod(call.q.shape[:-1]) * call.k_cache.shape[1] * (call.q.shape[-1] + call.v_cache.shape[-1])


family.declare("kv_cache_append", cpu=OURS, gpu=OURS)
family.declare("flash_attention_decode", cpu=OURS, gpu=OURS, autocast=lower("q"), multiply_adds=_multiply_adds)
