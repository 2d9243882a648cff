"""Attention over sequences."""

from typing import Any

import torch
from torch import Tensor

from ..._runtime.library import autocast, gradient, gradient_through, ops, refuse_gradient
from ..arguments import as_rng
from ..gradients import differentiate_reference
from . import reference

__all__ = ["flash_attention", "flash_attention_varlen", "rel_pos_attention"]


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    causal: bool = False,
    window_left: int = -1,
    window_right: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    dropout_p: float = 0.0,
    rng: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    *,
    generator: torch.Generator | None = None,
) -> Tensor:
    """`dropout(softmax(softcap(scale * q.k) + bias)) @ v`, in memory that is linear in the length, both ways.

    Query i stands at position `i + Lk - Lq`, as in flash-attn and unlike SDPA. Query head h reads key head
    `h // (H / Hk)`. A query that sees no key gives zeros, and zero gradients. A key that no query sees, and the bias
    where it is hidden, may hold NaN. q, k, v and the bias get gradients. Under `create_graph=True` the backward is
    plain PyTorch, which holds all `Lq * Lk` weights.

    Args:
        q: `[B, Lq, H, D]`, with D up to 256.
        k: `[B, Lk, Hk, D]`.
        v: `[B, Lk, Hk, Dv]`, of k's dtype, with Dv up to 256.
        mask: bool, True to keep. It broadcasts to `[B, H, Lq, Lk]` without being expanded.
        bias: added to the scores. It broadcasts in the same way.
        causal: a query sees no key after its position.
        window_left: how many keys before its position a query sees; -1 for all.
        window_right: how many after; -1 for all.
        scale: of the dot products; `D ** -0.5` by default.
        softcap: if positive, a score becomes `softcap * tanh(score / softcap)`.
        dropout_p: the share of the weights to drop.
        rng: int64 `[key, counter]` for the dropout, which is only read. By default one is drawn from `generator`.
        alibi_slopes: float32 `[H]` or `[B, H]`. A score loses its head's slope times the distance to the key.
        deterministic: the gradients have the same bits on every run, as under `torch.use_deterministic_algorithms`.
            On a CPU they always do.
        generator: torch's default one if None. Passing one breaks a compiled graph.

    Returns:
        `[B, Lq, H, Dv]`.
    """
    if dropout_p > 0 or rng is not None:
        rng = as_rng("flash_attention", rng, generator, q.device)
    return ops.flash_attention.default(
        q,
        k,
        v,
        mask,
        bias,
        causal,
        window_left,
        window_right,
        scale,
        softcap,
        dropout_p,
        rng,
        alibi_slopes,
        deterministic,
    )


def flash_attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    causal: bool = False,
    window_left: int = -1,
    window_right: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    dropout_p: float = 0.0,
    rng: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    *,
    generator: torch.Generator | None = None,
) -> Tensor:
    """`flash_attention` within each of several sequences that lie end to end. The other arguments are as there.

    A sequence may be empty. Rows outside all sequences give zeros, and get zero gradients.

    Args:
        q: `[total, H, D]`.
        k: `[total of keys, Hk, D]`.
        v: `[total of keys, Hk, Dv]`.
        cu_seqlens_q: `[sequences + 1]`, on q's device. Sequence i has the rows from entry i up to entry i + 1.
        cu_seqlens_k: the same for k and v.
        max_seqlen_q: at least the longest sequence of queries; a longer one is an error.
        max_seqlen_k: the same for the keys.

    Returns:
        `[total, H, Dv]`.
    """
    if dropout_p > 0 or rng is not None:
        rng = as_rng("flash_attention_varlen", rng, generator, q.device)
    packing = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return ops.flash_attention_varlen.default(
        q,
        k,
        v,
        *packing,
        causal,
        window_left,
        window_right,
        scale,
        softcap,
        dropout_p,
        rng,
        alibi_slopes,
        deterministic,
    )


def rel_pos_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rel_pos_h: Tensor,
    rel_pos_w: Tensor,
    grid_h: int,
    grid_w: int,
    scale: float | None = None,
) -> Tensor:
    """SAM's attention over a grid of tokens, without an L×L tensor. All five tensors get gradients.

    A score gains `q . rel_pos_h[qy - ky + grid_h - 1] + q . rel_pos_w[qx - kx + grid_w - 1]`, with q unscaled.

    Args:
        q: `[B, grid_h * grid_w, H, D]`, line by line.
        k: `[B, grid_h * grid_w, Hk, D]`.
        v: `[B, grid_h * grid_w, Hk, Dv]`.
        rel_pos_h: `[2 * grid_h - 1, D]`.
        rel_pos_w: `[2 * grid_w - 1, D]`.
        scale: of q . k; `D ** -0.5` by default.

    Returns:
        `[B, grid_h * grid_w, H, Dv]`.
    """
    return ops.rel_pos_attention.default(q, k, v, rel_pos_h, rel_pos_w, grid_h, grid_w, scale)


# One private op takes the arguments of all three, and has the one formula.
_NAMES = [argument.name for argument in ops._attention_forward.default._schema.arguments]
_DIFFERENTIABLE = [_NAMES.index(name) for name in ("q", "k", "v", "bias", "rel_pos_h", "rel_pos_w")]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.others = [None if isinstance(value, Tensor) else value for value in inputs]
    ctx.save_for_backward(*output, *(value if isinstance(value, Tensor) else None for value in inputs))


def _backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * len(ctx.needs_input_grad)
    out, statistics, remainder, *tensors = ctx.saved_tensors
    kept, *inputs = [other if t is None else t for t, other in zip(tensors, ctx.others, strict=True)]
    if torch.is_grad_enabled():
        return differentiate_reference(reference._attention_forward, (False, *inputs), [grad], ctx.needs_input_grad)
    bias_grad = any(ctx.needs_input_grad[_NAMES.index("bias") :])
    found = ops._attention_backward.default(grad, out, statistics, remainder if kept else None, bias_grad, *inputs)
    by_place = dict(zip(_DIFFERENTIABLE, found, strict=True))
    return tuple(by_place.get(i) if needed else None for i, needed in enumerate(ctx.needs_input_grad))


def _share_formula(op: Any) -> None:
    names = [argument.name for argument in op._schema.arguments]
    defaults = {argument.name: argument.default_value for argument in ops._attention_forward.default._schema.arguments}

    def forward(*args: Any) -> Tensor:
        named = dict(zip(names, args, strict=True))
        if named.get("alibi_slopes") is not None:
            refuse_gradient(op, alibi_slopes=named["alibi_slopes"])
        # ATen's CUDA kernels, which take most calls that have none of these, have no use for a remainder.
        only_ours = any(named.get(name) is not None for name in ("alibi_slopes", "rel_pos_h"))
        for_aten = named["q"].is_cuda and not (only_ours or named["softcap"] or named["dropout_p"])
        kept = {_NAMES[0]: named["q"].element_size() == 2 and not for_aten}
        return ops._attention_forward.default(*(defaults | named | kept).values())[0]

    gradient_through(op, forward)
    autocast(op, lower=("q", "k", "v"))


gradient(ops._attention_forward.default, _save, _backward)
for _name in __all__:
    _share_formula(getattr(ops, _name).default)
