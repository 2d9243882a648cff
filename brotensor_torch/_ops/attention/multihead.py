"""Attention layers.

A layer is the projections, the attention and the output projection.
"""

from torch import Tensor

from ..._runtime.library import ops
from . import compositions  # noqa: F401, which defines the ops

__all__ = [
    "attention",
    "cross_attention",
    "cross_attention_with_map",
    "flash_attention_project_kv",
    "flash_attention_q_with_kv_cached",
    "flash_attention_qkvo",
    "flash_attention_windowed",
    "mha",
    "self_attention",
    "self_attention_bias",
    "self_attention_decomposed_rel_pos",
]


def mha(
    x: Tensor,
    wq: Tensor,
    wk: Tensor,
    wv: Tensor,
    wo: Tensor,
    num_heads: int,
    bq: Tensor | None = None,
    bk: Tensor | None = None,
    bv: Tensor | None = None,
    bo: Tensor | None = None,
    key_mask: Tensor | None = None,
) -> Tensor:
    """Multi-head self-attention, as `nn.MultiheadAttention` with `batch_first=True`.

    The weights' shapes give the head sizes and the number of key heads, Hk, which divides H. Heads of more than 576
    features take memory that is quadratic in the length.

    Args:
        x: `[B, L, E]`.
        wq: `[H * D, E]`.
        wk: `[Hk * D, E]`.
        wv: `[Hk * Dv, E]`.
        wo: `[out, H * Dv]`.
        num_heads: H.
        bq: a value for each row of wq. bk, bv and bo are likewise.
        key_mask: bool `[B, L]`, True to keep: the opposite of torch's `key_padding_mask`.

    Returns:
        `[B, L, out]`.
    """
    return ops.mha.default(x, wq, wk, wv, wo, num_heads, bq, bk, bv, bo, key_mask)


def attention(x: Tensor, wq: Tensor, wk: Tensor, wv: Tensor, wo: Tensor, key_mask: Tensor | None = None) -> Tensor:
    """`mha` with one head and no biases."""
    return ops.attention.default(x, wq, wk, wv, wo, key_mask)


def self_attention(
    x: Tensor, wq: Tensor, wk: Tensor, wv: Tensor, wo: Tensor, num_heads: int, key_mask: Tensor | None = None
) -> Tensor:
    """`mha` with no biases."""
    return ops.self_attention.default(x, wq, wk, wv, wo, num_heads, key_mask)


def cross_attention(
    x: Tensor,
    context: Tensor,
    wq: Tensor,
    wk: Tensor,
    wv: Tensor,
    wo: Tensor,
    num_heads: int,
    key_mask: Tensor | None = None,
) -> Tensor:
    """`self_attention` with the keys and values projected from `context`, `[B, Lk, any width]`.

    `key_mask` is `[B, Lk]`, and the rows of the context that it hides may hold NaN.
    """
    return ops.cross_attention.default(x, context, wq, wk, wv, wo, num_heads, key_mask)


def cross_attention_with_map(
    x: Tensor,
    context: Tensor,
    wq: Tensor,
    wk: Tensor,
    wv: Tensor,
    wo: Tensor,
    num_heads: int,
    key_mask: Tensor | None = None,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`cross_attention`, and its softmax averaged over the heads, `[B, L, Lk]`. Both are twice differentiable.

    `bias` is added to the scores, and broadcasts to `[B, H, L, Lk]`.
    """
    return ops.cross_attention_with_map.default(x, context, wq, wk, wv, wo, num_heads, key_mask, bias)


def self_attention_bias(
    x: Tensor,
    wq: Tensor,
    wk: Tensor,
    wv: Tensor,
    wo: Tensor,
    num_heads: int,
    bias: Tensor | None,
    scale: float | None = None,
    bq: Tensor | None = None,
    bk: Tensor | None = None,
    bv: Tensor | None = None,
    bo: Tensor | None = None,
    key_mask: Tensor | None = None,
    sq: Tensor | None = None,
    sk: Tensor | None = None,
    sv: Tensor | None = None,
    so: Tensor | None = None,
) -> Tensor:
    """`mha` with a bias on the scores, as in T5.

    Args:
        bias: broadcasts to `[B, H, L, L]`, and gets a gradient.
        scale: of the dot products; `D ** -0.5` by default, and 1 for T5.
        sq: if given, wq is int8 and these are its scales, as from `quantize_int8`. sk, sv and so are likewise.
    """
    return ops.self_attention_bias.default(
        x, wq, wk, wv, wo, num_heads, bias, scale, bq, bk, bv, bo, key_mask, sq, sk, sv, so
    )


def self_attention_decomposed_rel_pos(
    x: Tensor,
    w_qkv: Tensor,
    b_qkv: Tensor | None,
    wo: Tensor,
    bo: Tensor | None,
    rel_pos_h: Tensor,
    rel_pos_w: Tensor,
    num_heads: int,
    window: int = 0,
) -> Tensor:
    """The attention layer of SAM's image encoder, around `rel_pos_attention`.

    Args:
        x: `[B, height, width, E]`.
        w_qkv: `[3 * H * D, E]`: all the queries' rows, then the keys', then the values'.
        b_qkv: `[3 * H * D]`.
        wo: `[out, H * D]`.
        bo: `[out]`.
        rel_pos_h: `[2 * height - 1, D]`, or `[2 * window - 1, D]` with a window.
        rel_pos_w: likewise for the width.
        num_heads: H.
        window: if positive, x is padded with zeros to whole square tiles of this size, and each attends to itself.

    Returns:
        `[B, height, width, out]`.
    """
    return ops.self_attention_decomposed_rel_pos.default(
        x, w_qkv, b_qkv, wo, bo, rel_pos_h, rel_pos_w, num_heads, window
    )


def flash_attention_windowed(q: Tensor, k: Tensor, v: Tensor, window: int, key_mask: Tensor | None = None) -> Tensor:
    """Causal `flash_attention` in which a query sees the last `window` keys, its own included; 0 for all.

    q, k and v are `[B, L, H, D]`, as there. `key_mask` is bool `[B, Lk]`, True to keep.
    """
    return ops.flash_attention_windowed.default(q, k, v, window, key_mask)


def flash_attention_qkvo(
    x: Tensor,
    context: Tensor | None,
    wq: Tensor,
    wk: Tensor,
    wv: Tensor,
    wo: Tensor,
    num_heads: int,
    bq: Tensor | None = None,
    bk: Tensor | None = None,
    bv: Tensor | None = None,
    bo: Tensor | None = None,
    key_mask: Tensor | None = None,
    causal: bool = False,
    sq: Tensor | None = None,
    sk: Tensor | None = None,
    sv: Tensor | None = None,
    so: Tensor | None = None,
) -> Tensor:
    """`mha` that saves only its inputs for the backward, which runs it again. Heads have up to 576 features.

    Args:
        context: `[B, Lk, any width]` to project the keys and values from, or None for x.
        key_mask: bool `[B, Lk]`, True to keep.
        causal: as in `flash_attention`.
        sq: if given, wq is int8 and these are its scales, as from `quantize_int8`. sk, sv and so are likewise.
    """
    return ops.flash_attention_qkvo.default(
        x, context, wq, wk, wv, wo, num_heads, bq, bk, bv, bo, key_mask, causal, sq, sk, sv, so
    )


def flash_attention_project_kv(
    context: Tensor,
    wk: Tensor,
    wv: Tensor,
    num_heads: int,
    bk: Tensor | None = None,
    bv: Tensor | None = None,
    sk: Tensor | None = None,
    sv: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The first half of `flash_attention_qkvo`, for a context that is attended to many times.

    `num_heads` is the number of key heads, Hk. The other arguments are as there.

    Returns:
        k `[B, Lk, Hk, D]` and v `[B, Lk, Hk, Dv]`.
    """
    return ops.flash_attention_project_kv.default(context, wk, wv, num_heads, bk, bv, sk, sv)


def flash_attention_q_with_kv_cached(
    x: Tensor,
    k: Tensor,
    v: Tensor,
    wq: Tensor,
    wo: Tensor,
    bq: Tensor | None = None,
    bo: Tensor | None = None,
    key_mask: Tensor | None = None,
    causal: bool = False,
    sq: Tensor | None = None,
    so: Tensor | None = None,
) -> Tensor:
    """The rest of `flash_attention_qkvo`, with the same bits, given k and v from `flash_attention_project_kv`.

    The number of query heads follows from the shapes of wq and k. The other arguments are as there.
    """
    return ops.flash_attention_q_with_kv_cached.default(x, k, v, wq, wo, bq, bo, key_mask, causal, sq, so)
