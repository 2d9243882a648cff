"""The functions of flash-attn 2.8, with its signatures and meaning, on every device and in float32 too.

Import this module in its place. An option that is not supported raises `NotImplementedError` with its name.
"""

import torch
from torch import Tensor

from .._ops.arguments import as_count, unrecorded
from .._ops.attention.decode import flash_attention_decode, kv_cache_append
from .._ops.attention.flash import flash_attention, flash_attention_varlen
from .._ops.indexing.rows import embedding_lookup
from .._ops.rope.rope import rope_apply
from .._runtime.check import Check

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def _window(check: Check, window_size: tuple[int, int]) -> tuple[int, int]:
    check.that(len(window_size) == 2, "window_size", "must be (left, right), got ", window_size)
    return max(window_size[0], -1), max(window_size[1], -1)  # any negative number lifts the limit


def _unpack(op: str, name: str, packed: Tensor, rank: int, return_attn_probs: bool) -> tuple[Tensor, ...]:
    check, form = Check(op, name, packed), f"[{'B, L' if rank == 5 else 'total'}, {len(name)}, H, D]"
    check.unsupported("return_attn_probs", return_attn_probs, False)
    check.that(
        packed.dim() == rank and packed.shape[-3] == len(name), name, "must be ", form, ", got shape ", packed.shape
    )
    return packed.unbind(-3)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor:
    """`flash_attention` on `[B, L, H, D]` operands. `return_attn_probs` is not supported."""
    check = Check("flash_attn_func", "q", q)
    check.unsupported("return_attn_probs", return_attn_probs, False)
    left, right = _window(check, window_size)
    return flash_attention(
        q, k, v, None, None, causal, left, right, softmax_scale, softcap, dropout_p, None, alibi_slopes, deterministic
    )


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor:
    """`flash_attn_func` with k and v stacked as `[B, Lk, 2, Hk, D]`."""
    k, v = _unpack("flash_attn_kvpacked_func", "kv", kv, 5, return_attn_probs)
    return flash_attn_func(q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor:
    """`flash_attn_func` with q, k and v stacked as `[B, L, 3, H, D]`."""
    q, k, v = _unpack("flash_attn_qkvpacked_func", "qkv", qkv, 5, return_attn_probs)
    return flash_attn_func(q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Tensor:
    """`flash_attention_varlen`. `return_attn_probs` and `block_table` are refused."""
    check = Check("flash_attn_varlen_func", "q", q)
    check.unsupported("return_attn_probs", return_attn_probs, False)
    check.unsupported("block_table", block_table)
    left, right = _window(check, window_size)
    packing = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return flash_attention_varlen(
        q, k, v, *packing, causal, left, right, softmax_scale, softcap, dropout_p, None, alibi_slopes, deterministic
    )


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor:
    """`flash_attn_varlen_func` with k and v stacked as `[total, 2, Hk, D]`."""
    k, v = _unpack("flash_attn_varlen_kvpacked_func", "kv", kv, 4, return_attn_probs)
    packing = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return flash_attn_varlen_func(
        q, k, v, *packing, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    )


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor:
    """`flash_attn_varlen_func` with q, k and v stacked as `[total, 3, H, D]`."""
    q, k, v = _unpack("flash_attn_varlen_qkvpacked_func", "qkv", qkv, 4, return_attn_probs)
    packing = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    return flash_attn_varlen_func(
        q, k, v, *packing, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    )


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, start: Tensor, advance: bool, interleaved: bool) -> Tensor:
    positions = start.to(x.device).view(-1, 1) + torch.arange(x.shape[1], device=x.device) * int(advance)
    return rope_apply(x, embedding_lookup(cos, positions), embedding_lookup(sin, positions), interleaved)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Tensor:
    """Appends k and v, if given, to the caches in place, and attends to the caches.

    As in flash-attn, it takes tensors that require gradients, and its result has none.

    `cache_batch_idx`, `block_table`, `num_splits` and `return_softmax_lse` are not supported.

    Args:
        rotary_cos: `[positions, R/2]`, like `rotary_sin`. New key i rotates by row `cache_seqlens + i`. So does query
            i if the call is causal or has a window; otherwise every query rotates by row `cache_seqlens`.
        cache_seqlens: the rows in use before the append, left padding included: `[B]` or one number. None for all.
        cache_leftpad: `[B]`, how many rows of each cache to skip.
    """
    check = Check("flash_attn_with_kvcache", "q", q)
    check.unsupported("cache_batch_idx", cache_batch_idx)
    check.unsupported("block_table", block_table)
    check.unsupported("num_splits", num_splits, 0)
    check.unsupported("return_softmax_lse", return_softmax_lse, False)
    check.rank("q", q, 4, "[B, Lq, H, D]")
    check.rank("k_cache", k_cache, 4, "[B, Lmax, Hk, D]")
    for name, value, other, needed in (
        ("k", k, "v", v),
        ("v", v, "k", k),
        ("cache_seqlens", cache_seqlens, "k", k),
        ("rotary_cos", rotary_cos, "rotary_sin", rotary_sin),
        ("rotary_sin", rotary_sin, "rotary_cos", rotary_cos),
        ("k", k, "rotary_cos", rotary_cos),
    ):
        check.that(value is not None or needed is None, name, "must be given with ", other, ", got None")
    q, k_cache, v_cache = map(unrecorded, (q, k_cache, v_cache))
    k, v, rotary_cos, rotary_sin, alibi_slopes = (
        None if t is None else unrecorded(t) for t in (k, v, rotary_cos, rotary_sin, alibi_slopes)
    )
    left, right = _window(check, window_size)
    lengths, key_mask = as_count(k_cache.shape[1] if cache_seqlens is None else cache_seqlens), None
    if cache_leftpad is not None:
        check.dtype("cache_leftpad", cache_leftpad, torch.int32, q.shape[:1])
        key_mask = torch.arange(k_cache.shape[1], device=q.device) >= cache_leftpad[:, None]
    options = left + 1, softmax_scale, softcap, 0 if causal else right, alibi_slopes

    if k is not None and v is not None:
        check.rank("k", k, 4, "[B, L, Hk, D]")
        # With no queries this only checks the arguments, before the caches are written.
        flash_attention_decode(q[:, :0], k_cache, v_cache, lengths, key_mask, *options)
        if rotary_cos is not None and rotary_sin is not None:
            check.rank("rotary_cos", rotary_cos, 2, "[positions, R/2]")
            check.floating("rotary_sin", rotary_sin, rotary_cos.shape)
            rows, capacity = rotary_cos.shape[0], k_cache.shape[1]
            check.that(
                rows >= capacity, "rotary_cos", "must have a row for each of the cache's ", capacity, ", got ", rows
            )
            q = _rotate(q, rotary_cos, rotary_sin, lengths, causal or left >= 0 or right >= 0, rotary_interleaved)
            k = _rotate(k, rotary_cos, rotary_sin, lengths, True, rotary_interleaved)
        kv_cache_append(k, v, k_cache, v_cache, lengths)
        lengths = lengths + k.shape[1]
    return flash_attention_decode(q, k_cache, v_cache, lengths, key_mask, *options)
