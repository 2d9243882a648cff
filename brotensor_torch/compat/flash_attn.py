"""The functions of flash-attn 2.8, with its signatures and meaning, on every device and in float32 too.

Import this module in its place.

With `return_attn_probs`, a function returns its result, the log-sum-exp and `S_dmask`. The log-sum-exp is float32
`[B, H, Lq]` or `[H, total]`, inf for a query that sees no key, and passes on a gradient. `S_dmask` is empty unless
there is dropout. Then it is the whole softmax, negated where it was dropped, with both lengths rounded up to 128s.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._ops.arguments import as_count, as_rng, unrecorded
from .._ops.attention.decode import flash_attention_decode, kv_cache_append
from .._ops.attention.flash import flash_attention, flash_attention_varlen
from .._ops.attention.reference import signed_weights
from .._ops.indexing.rows import embedding_lookup
from .._ops.reference import require
from .._ops.rope.rope import rope_apply
from .._runtime.check import Check
from .._runtime.func.plain import may_vary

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


def _unpack(op: str, name: str, packed: Tensor, rank: int) -> tuple[Tensor, ...]:
    check, form = Check(op, name, packed), f"[{'B, L' if rank == 5 else 'total'}, {len(name)}, H, D]"
    check.that(
        packed.dim() == rank and packed.shape[-3] == len(name), name, "must be ", form, ", got shape ", packed.shape
    )
    return packed.unbind(-3)


def _as_theirs(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
    return out, lse.masked_fill(lse == -torch.inf, torch.inf)


def _options(
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window: tuple[int, int],
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
) -> dict[str, Any]:
    """flash-attn's options by our names."""
    return {
        "dropout_p": dropout_p,
        "scale": softmax_scale,
        "causal": causal,
        "window_left": window[0],
        "window_right": window[1],
        "softcap": softcap,
        "alibi_slopes": alibi_slopes,
        "deterministic": deterministic,
    }


def _attend(function: Any, return_attn_probs: bool, **arguments: Any) -> Any:
    if not return_attn_probs:
        return function(**arguments)
    q, dropout_p = arguments["q"], arguments["dropout_p"]
    arguments["rng"] = as_rng("flash_attention", None, None, q.device) if dropout_p > 0 else None
    out, lse = _as_theirs(*function(**arguments, return_lse=True))
    if dropout_p == 0:
        return out, lse, out.new_empty(0)
    weights = signed_weights(**{name: unrecorded(value) for name, value in arguments.items()}).to(out.dtype)
    queries, keys = (arguments.get(f"max_seqlen_{side}", arguments[side].shape[1]) for side in "qk")
    padding = 0, keys + -keys % 128 - weights.shape[3], 0, queries + -queries % 128 - weights.shape[2]
    return out, lse, F.pad(weights, padding)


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
) -> Any:
    """`flash_attention` on `[B, L, H, D]` operands."""
    left, right = _window(Check("flash_attn_func", "q", q), window_size)
    options = _options(dropout_p, softmax_scale, causal, (left, right), softcap, alibi_slopes, deterministic)
    return _attend(flash_attention, return_attn_probs, q=q, k=k, v=v, **options)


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
) -> Any:
    """`flash_attn_func` with k and v stacked as `[B, Lk, 2, Hk, D]`."""
    k, v = _unpack("flash_attn_kvpacked_func", "kv", kv, 5)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_func(q, k, v, *options, return_attn_probs)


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
) -> Any:
    """`flash_attn_func` with q, k and v stacked as `[B, L, 3, H, D]`."""
    q, k, v = _unpack("flash_attn_qkvpacked_func", "qkv", qkv, 5)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_func(q, k, v, *options, return_attn_probs)


def _gather_pages(pools: tuple[Tensor, Tensor], block_table: Tensor, offsets: Tensor, longest: int) -> list[Tensor]:
    """Packs the sequences' keys and values, and leaves some rows after them that none of them has."""
    blocks, size = pools[0].shape[:2]
    rows = torch.arange(len(block_table) * min(longest, block_table.shape[1] * size), device=offsets.device)
    is_used = (rows >= offsets[0]) & (rows < offsets[-1])
    sequence = torch.searchsorted(offsets[1:].contiguous(), rows, right=True) * is_used
    position = (rows - offsets[sequence]) * is_used
    require(position < block_table.shape[1] * size, "flash_attn_varlen_func: cu_seqlens_k must fit in block_table")
    block = block_table[sequence, position // size] * is_used
    require((block >= 0) & (block < blocks), "flash_attn_varlen_func: block_table must name blocks of k")
    return [pool[block, position % size] for pool in pools]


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
) -> Any:
    """`flash_attention_varlen`.

    With `block_table`, k and v are `[blocks, block size, Hk, D]`, for any block size. They are read in place, unless
    there is dropout or a gradient is wanted.
    """
    check = Check("flash_attn_varlen_func", "q", q)
    left, right = _window(check, window_size)
    if block_table is not None:
        check.rank("cu_seqlens_k", cu_seqlens_k, 1, "[sequences + 1]")
        check.rank("block_table", block_table, 2, "[sequences, blocks of a sequence]")
        check.shape("block_table", block_table, (len(cu_seqlens_k) - 1, block_table.shape[1]))
        check.rank("k", k, 4, "[blocks, block size, Hk, D] with a block_table")
        if dropout_p == 0 and not (torch.is_grad_enabled() and any(map(may_vary, (q, k, v)))):
            scoring = None, left + 1, softmax_scale, softcap, 0 if causal else right, alibi_slopes, None
            packing = block_table, cu_seqlens_q, max_seqlen_q
            found = flash_attention_decode(
                q, k, v, cu_seqlens_k.diff(), *scoring, *packing, return_lse=return_attn_probs
            )
            return (*_as_theirs(*found), q.new_empty(0)) if return_attn_probs else found
        k, v = _gather_pages((k, v), block_table, cu_seqlens_k, max_seqlen_k)
    options = _options(dropout_p, softmax_scale, causal, (left, right), softcap, alibi_slopes, deterministic)
    options |= {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    options |= {"max_seqlen_q": max_seqlen_q, "max_seqlen_k": max_seqlen_k}
    return _attend(flash_attention_varlen, return_attn_probs, q=q, k=k, v=v, **options)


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
) -> Any:
    """`flash_attn_varlen_func` with k and v stacked as `[total, 2, Hk, D]`."""
    k, v = _unpack("flash_attn_varlen_kvpacked_func", "kv", kv, 4)
    packing = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    scoring = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    arguments = (*packing, *scoring, deterministic, return_attn_probs)
    return flash_attn_varlen_func(q, k, v, *arguments)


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
) -> Any:
    """`flash_attn_varlen_func` with q, k and v stacked as `[total, 3, H, D]`."""
    q, k, v = _unpack("flash_attn_varlen_qkvpacked_func", "qkv", qkv, 4)
    packing = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    scoring = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    arguments = (*packing, *scoring, deterministic, return_attn_probs)
    return flash_attn_varlen_func(q, k, v, *arguments)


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
) -> Any:
    """Appends k and v, if given, to the caches in place, and attends to the caches.

    As in flash-attn, it takes tensors that require gradients, and its result has none.

    Args:
        rotary_cos: `[positions, R/2]`, like `rotary_sin`. New key i rotates by row `cache_seqlens + i`. So does query
            i if the call is causal or has a window; otherwise every query rotates by row `cache_seqlens`.
        cache_seqlens: the rows in use before the append, left padding included: `[B]` or one number. None for all.
        cache_batch_idx: `[B]`, which entry of the caches each sequence has.
        cache_leftpad: `[B]`, how many rows of each cache to skip.
        block_table: `[B, blocks of a sequence]`, for caches of `[blocks, block size, Hk, D]` with any block size.
        num_splits: into how many parts at most a sequence's keys are split; 0 for no limit.
        return_softmax_lse: also gives the log-sum-exp, float32 `[B, H, Lq]`, which is inf for a query that sees no key.
    """
    check = Check("flash_attn_with_kvcache", "q", q)
    check.rank("q", q, 4, "[B, Lq, H, D]")
    check.rank("k_cache", k_cache, 4, "[B, Lmax, Hk, D]")
    check.that(num_splits >= 0, "num_splits", "must not be negative, got ", num_splits)
    if cache_batch_idx is not None:
        check.that(block_table is None, "cache_batch_idx", "must be None with a block_table, got a tensor")
        check.dtype("cache_batch_idx", cache_batch_idx, torch.int32, q.shape[:1])
        is_entry = (cache_batch_idx >= 0) & (cache_batch_idx < len(k_cache))
        require(is_entry, "flash_attn_with_kvcache: cache_batch_idx must name entries of the cache")
        block_table = cache_batch_idx[:, None]  # each entry of the caches is one block
    if block_table is not None:
        check.rank("block_table", block_table, 2, "[B, blocks of a sequence]")
    capacity = k_cache.shape[1] * (1 if block_table is None else block_table.shape[1])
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
    lengths, key_mask = as_count(capacity if cache_seqlens is None else cache_seqlens), None
    if cache_leftpad is not None:
        check.dtype("cache_leftpad", cache_leftpad, torch.int32, q.shape[:1])
        key_mask = torch.arange(capacity, device=q.device) >= cache_leftpad[:, None]
    options = left + 1, softmax_scale, softcap, 0 if causal else right, alibi_slopes, None, block_table

    if k is not None and v is not None:
        check.rank("k", k, 4, "[B, L, Hk, D]")
        # With no queries this only checks the arguments, before the caches are written.
        flash_attention_decode(q[:, :0], k_cache, v_cache, lengths, key_mask, *options)
        if block_table is not None and cache_batch_idx is None:  # the append checks only the entries that it uses
            first_rows = torch.arange(block_table.shape[1], device=q.device) * k_cache.shape[1]
            is_fine = ((block_table >= 0) & (block_table < len(k_cache))) | (
                first_rows >= lengths[..., None].to(q.device)
            )
            require(is_fine, "flash_attn_with_kvcache: block_table must name blocks of the cache")
        if rotary_cos is not None and rotary_sin is not None:
            check.rank("rotary_cos", rotary_cos, 2, "[positions, R/2]")
            check.floating("rotary_sin", rotary_sin, rotary_cos.shape)
            rows = rotary_cos.shape[0]
            check.that(
                rows >= capacity, "rotary_cos", "must have a row for each of the cache's ", capacity, ", got ", rows
            )
            q = _rotate(q, rotary_cos, rotary_sin, lengths, causal or left >= 0 or right >= 0, rotary_interleaved)
            k = _rotate(k, rotary_cos, rotary_sin, lengths, True, rotary_interleaved)
        kv_cache_append(k, v, k_cache, v_cache, lengths, block_table)
        lengths = lengths + k.shape[1]
    found = flash_attention_decode(
        q, k_cache, v_cache, lengths, key_mask, *options, max_splits=num_splits, return_lse=return_softmax_lse
    )
    return _as_theirs(*found) if return_softmax_lse else found
