"""Attention over a cache."""

import math
from typing import Any

from torch import Tensor

from ..._runtime.family import Family
from ..._runtime.library import ops
from ..._runtime.records import OURS, Call, lower
from ..arguments import as_count

__all__ = ["flash_attention_decode", "kv_cache_append", "qkv_rope_append"]

family = Family(__name__)


def kv_cache_append(
    k: Tensor,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    start: Tensor | int,
    block_table: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> None:
    """Writes new keys and values into the caches, in place, from each sequence's position `start` on.

    Rows that do not fit are an error. Values are converted if one side is float32 and the other half.
    Under `torch.compile` with dynamic shapes, give each layer caches of its own, not slices of one tensor.

    Args:
        k: `[B, L, Hk, D]`, or with `cu_seqlens`, `[total, Hk, D]`.
        v: the same, with Dv features. It and `v_cache` are None where the values are a part of the keys.
        k_cache: `[B, Lmax, Hk, D]`, or with `block_table`, `[blocks, block size, Hk, D]`.
        v_cache: the same, with Dv features, of k_cache's dtype.
        start: each sequence's length so far, left padding included: `[B]`, or one for all. It is not changed.
        block_table: `[B, blocks of a sequence]`. Position p of sequence b is row `p % block size` of block
            `block_table[b, p // block size]`. Only the entries of the new positions are read. If two sequences write
            the same row, each of its elements comes from either.
        cu_seqlens: `[B + 1]`. Sequence i has the rows of k from entry i up to entry i + 1.
    """
    if v is None and v_cache is None:
        v, v_cache = (t.new_empty(*t.shape[:-1], 0) for t in (k, k_cache))
    ops.kv_cache_append.default(k, v, k_cache, v_cache, as_count(start), block_table, cu_seqlens)


def qkv_rope_append(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    start: Tensor | int,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    interleaved: bool = False,
) -> Tensor:
    """All that lies between a layer's first product and its attention: QK-norm, RoPE and the write to the caches.

    It equals `rms_norm` and `rope_apply` on q and k, and `kv_cache_append`, but rounds once. There is no gradient.

    Args:
        qkv: `[B, L, H + 2 Hk, D]`: the heads of q, of k and of v.
        cos: `[L, R/2]` or `[B, L, R/2]`. Only the first R features of a head are rotated.
        sin: likewise.
        k_cache: `[B, Lmax, Hk, D]`.
        v_cache: the same.
        start: each sequence's length so far: `[B]`, or one for all.
        q_weight: `[D]`. Without it, q is not normed.
        k_weight: the same for k.
        eps: as in `rms_norm`.
        weight_offset: likewise.
        interleaved: as in `rope_apply`.

    Returns:
        q, `[B, L, H, D]`.
    """
    norms = q_weight, k_weight, eps, weight_offset
    return ops.qkv_rope_append.default(qkv, cos, sin, k_cache, v_cache, as_count(start), *norms, interleaved)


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
    sinks: Tensor | None = None,
    block_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_splits: int = 0,
    *,
    return_lse: bool = False,
) -> Any:
    """Causal attention of the newest Lq tokens over a cache that already holds them, for prefill and for decode.

    Query i stands at position `lengths - Lq + i`, and sees the keys up to there. Query head h reads key head
    `h // (H / Hk)`. Keys past the length or masked out may hold NaN, and a query that sees no key gives zeros.
    There is no gradient. Autocast casts q alone: a cache is never copied.

    Args:
        q: `[B, Lq, H, D]`, or with `cu_seqlens_q`, `[total, H, D]`. D is up to 576.
        k_cache: `[B, Lmax, Hk, D]`, or with `block_table`, `[blocks, block size, Hk, D]`.
        v_cache: the same, with up to 576 features, of k_cache's dtype. It may be a view of k_cache.
        lengths: the rows in use, `start + Lq` after `kv_cache_append`: `[B]`, or one for all.
        key_mask: bool `[B, Lmax]`, True to keep.
        window: of the keys up to its own, a query sees only the last this many; 0 for all.
        scale: of the dot products; `D ** -0.5` by default.
        softcap: if positive, a score becomes `softcap * tanh(score / softcap)`.
        lookahead: a query also sees this many keys after its own; -1 for all up to the length.
        alibi_slopes: float32 `[H]` or `[B, H]`. A score loses its head's slope times the distance to the key.
        sinks: `[H]`. Each head has one more score in its softmax, which has no value.
        block_table: `[B, blocks of a sequence]`, as in `kv_cache_append`; Lmax is then what a row of it can hold.
            Sequences may share blocks. An entry past a sequence's length, or before its window, is never read.
        cu_seqlens_q: `[B + 1]`. Sequence i has the rows of q from entry i up to entry i + 1, and other rows give zeros.
        max_seqlen_q: at least the most queries that a sequence has. Without it, a GPU allows for all of them.
        max_splits: into how many parts at most a sequence's keys are split, to share the work; 0 for no limit.
        return_lse: also gives each query's log-sum-exp, as `flash_attention` does.

    Returns:
        A tensor like q with v's features; or that and the log-sum-exp, float32 `[B, H, Lq]` or `[H, total]`.
    """
    scoring = key_mask, window, scale, softcap, lookahead, alibi_slopes, sinks
    op = ops.flash_attention_decode.lse if return_lse else ops.flash_attention_decode.default
    return op(q, k_cache, v_cache, as_count(lengths), *scoring, block_table, cu_seqlens_q, max_seqlen_q, max_splits)


def _multiply_adds(call: Call) -> int:
    """The whole cache counts, as it does under a mask."""
    keys = call.k_cache.shape[1] * (1 if call.block_table is None else call.block_table.shape[1])
    return math.prod(call.q.shape[:-1]) * keys * (call.q.shape[-1] + call.v_cache.shape[-1])


family.declare("kv_cache_append", cpu=OURS, gpu=OURS, schema_version=2)
family.declare("qkv_rope_append", cpu=OURS, gpu=OURS)
family.declare(
    "flash_attention_decode",
    "flash_attention_decode.lse",
    cpu=OURS,
    gpu=OURS,
    autocast=lower("q"),
    schema_version=2,
    multiply_adds=_multiply_adds,
)
