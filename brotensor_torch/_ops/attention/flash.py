"""Attention over sequences."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ..._runtime.autograd import Grads, Saved, differentiate_reference
from ..._runtime.family import Family
from ..._runtime.library import defaults_of, ops, tensor_arguments
from ..._runtime.records import ATEN, OURS, Backward, Call, Through, lower
from ..._runtime.torch_private import disable_modes
from ..arguments import as_rng

__all__ = ["flash_attention", "flash_attention_varlen", "rel_pos_attention"]

family = Family(__name__)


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
    sinks: Tensor | None = None,
    *,
    return_lse: bool = False,
    generator: torch.Generator | None = None,
) -> Any:
    """`dropout(softmax(softcap(scale * q.k) + bias)) @ v`, in memory that is linear in the length, both ways.

    Query i stands at position `i + Lk - Lq`, as in flash-attn and unlike SDPA. Query head h reads key head
    `h // (H / Hk)`. A query that sees no key gives zeros, and zero gradients. A key that no query sees, and the bias
    where it is hidden, may hold NaN. q, k, v, the bias and the sinks get gradients. Under `create_graph=True` the
    backward is plain PyTorch, which holds all `Lq * Lk` weights.

    Args:
        q: `[B, Lq, H, D]`, with D up to 576.
        k: `[B, Lk, Hk, D]`.
        v: `[B, Lk, Hk, Dv]`, of k's dtype, with Dv up to 576. It may be a view of k.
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
        sinks: `[H]`. Each head has one more score in its softmax, which has no value. It is not scaled or capped.
        return_lse: also gives each query's log-sum-exp of its scores and its sink, as the op's overload `lse` does.
        generator: torch's default one if None. Passing one breaks a compiled graph.

    Returns:
        `[B, Lq, H, Dv]`; or that and the log-sum-exp, float32 `[B, H, Lq]`, which passes on a gradient too. It is -inf
        for a query that sees no key and has no sink.
    """
    if dropout_p > 0 or rng is not None:
        rng = as_rng("flash_attention", rng, generator, q.device)
    op = ops.flash_attention.lse if return_lse else ops.flash_attention.default
    return op(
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
        sinks,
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
    sinks: Tensor | None = None,
    *,
    return_lse: bool = False,
    generator: torch.Generator | None = None,
) -> Any:
    """`flash_attention` within each of several sequences that lie end to end. The other arguments are as there.

    A sequence may be empty. Rows outside all sequences give zeros and a log-sum-exp of -inf, and get zero gradients.

    Args:
        q: `[total, H, D]`.
        k: `[total of keys, Hk, D]`.
        v: `[total of keys, Hk, Dv]`.
        cu_seqlens_q: `[sequences + 1]`, on q's device. Sequence i has the rows from entry i up to entry i + 1.
        cu_seqlens_k: the same for k and v.
        max_seqlen_q: at least the longest sequence of queries; a longer one is an error.
        max_seqlen_k: the same for the keys.

    Returns:
        `[total, H, Dv]`; or that and the log-sum-exp, float32 `[H, total]`.
    """
    if dropout_p > 0 or rng is not None:
        rng = as_rng("flash_attention_varlen", rng, generator, q.device)
    packing = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    scoring = causal, window_left, window_right, scale, softcap, dropout_p, rng, alibi_slopes
    op = ops.flash_attention_varlen.lse if return_lse else ops.flash_attention_varlen.default
    return op(q, k, v, *packing, *scoring, deterministic, sinks)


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
        q: `[B, grid_h * grid_w, H, D]`, row by row.
        k: `[B, grid_h * grid_w, Hk, D]`.
        v: `[B, grid_h * grid_w, Hk, Dv]`.
        rel_pos_h: `[2 * grid_h - 1, D]`.
        rel_pos_w: `[2 * grid_w - 1, D]`.
        scale: of q . k; `D ** -0.5` by default.

    Returns:
        `[B, grid_h * grid_w, H, Dv]`.
    """
    return ops.rel_pos_attention.default(q, k, v, rel_pos_h, rel_pos_w, grid_h, grid_w, scale)


# One private op takes the arguments of all three, between `keep_remainder` and `return_lse`, and has the one backward.
_FORWARD = ops._attention_forward.default
_, *_ARGUMENTS, _ = defaults_of(_FORWARD)
_WITH_GRADIENTS = "q", "k", "v", "bias", "rel_pos_h", "rel_pos_w", "sinks"


def _forward(return_lse: bool = False, **given: Any) -> Any:
    call = Call(**defaults_of(_FORWARD) | given)
    # ATen's CUDA kernels, which take most calls that have none of these, have no use for a remainder.
    adds = call.alibi_slopes is not None or call.rel_pos_h is not None or call.sinks is not None
    needs_ours = adds or call.softcap or call.dropout_p
    keep_remainder = call.q.element_size() == 2 and bool(needs_ours or not call.q.is_cuda)
    results = _FORWARD(keep_remainder, *call.arguments(*_ARGUMENTS), return_lse)
    return results[:2] if return_lse else results[0]


def _backward(saved: Saved, grad: Tensor | None, grad_lse: Tensor | None) -> Grads:
    remainder = saved.remainder if saved.keep_remainder else None
    grad_lse = grad_lse if saved.return_lse else None
    if torch.is_grad_enabled():
        saved.keep_remainder = False
        return differentiate_reference(saved, grad, grad_lse)
    grad = torch.zeros_like(saved.result) if grad is None else grad
    bias_grad = saved.needs("bias", "rel_pos_h", "rel_pos_w")
    found = ops._attention_backward.default(
        grad, saved.result, saved.statistics, remainder, bias_grad, *saved.arguments(*_ARGUMENTS), grad_lse
    )
    return dict(zip(_WITH_GRADIENTS, found, strict=True))


def _pairs(call: Call) -> int:
    """Of a query and a key, over all heads."""
    q, k, offsets = call.q, call.k, getattr(call, "cu_seqlens_q", None)
    if offsets is None:
        return math.prod(q.shape[:-1]) * k.shape[1]
    if offsets.is_meta or type(offsets) is not Tensor:  # it has no values
        return math.prod(q.shape[:-1]) * call.max_seqlen_k
    with disable_modes():
        return q.shape[1] * int((offsets.diff().long() * call.cu_seqlens_k.diff()).sum())


def _relative_positions(call: Call) -> int:
    """Each query meets a row of a table for each row and each column of the grid."""
    return 0 if getattr(call, "rel_pos_h", None) is None else call.q.numel() * (call.grid_h + call.grid_w)


def _multiply_adds(call: Call) -> int:
    return _pairs(call) * (call.q.shape[-1] + call.v.shape[-1]) + _relative_positions(call)


def _backward_multiply_adds(call: Call) -> int:
    """The scores are computed again."""
    return _pairs(call) * (3 * call.q.shape[-1] + 2 * call.v.shape[-1]) + 3 * _relative_positions(call)


def _declare(name: str, *others_with_gradients: str, **facts: Any) -> None:
    forward = functools.partial(_forward, name.endswith(".lse"))
    gradient = Through(("q", "k", "v", *others_with_gradients), forward, twice=True)
    autocast = lower("q", "k", "v")
    family.declare(name, gpu=OURS | ATEN, gradient=gradient, autocast=autocast, multiply_adds=_multiply_adds, **facts)


for _overload in ("", ".lse"):
    _declare(f"flash_attention{_overload}", "bias", "sinks", cpu=OURS | ATEN, deterministic=False, schema_version=2)
    _declare(f"flash_attention_varlen{_overload}", "sinks", cpu=OURS, deterministic=False, schema_version=2)
_declare("rel_pos_attention", "rel_pos_h", "rel_pos_w", cpu=OURS | ATEN)
family.declare(
    "_attention_forward",
    cpu=OURS | ATEN,
    gpu=OURS | ATEN,
    gradient=Backward(
        _WITH_GRADIENTS,
        _backward,
        saves=(*tensor_arguments(_FORWARD), "result", "statistics", "remainder"),
        results=("result", "lse"),
        extras=("statistics", "remainder"),
    ),
    schema_version=2,
    multiply_adds=_multiply_adds,
)
family.declare(
    "_attention_backward", cpu=OURS | ATEN, gpu=OURS | ATEN, schema_version=2, multiply_adds=_backward_multiply_adds
)
