"""The gated delta rule."""

from typing import Any

import torch
from torch import Tensor

from ..._runtime.library import autocast, gradient, ops
from ..gradients import differentiate_reference
from . import reference

__all__ = ["gated_delta_rule", "gated_delta_rule_step"]


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    scale: float | None = None,
    l2norm_qk: bool = False,
) -> tuple[Tensor, Tensor]:
    """The linear attention of Gated DeltaNet and Qwen3.5. Every floating input gets a gradient, from both results.

    Each token takes a `[K, V]` state S to `exp(g) * S`, adds `outer(k, beta * (v - k @ S))`, and gives `scale * q @ S`.
    Value head j reads key head `j // (Hv / H)`.

    Args:
        q: `[B, T, H, K]`, with K up to 256 on a GPU.
        k: of q's shape.
        v: `[B, T, Hv, V]`.
        g: `[B, T, Hv]`, the logarithm of the decay.
        beta: `[B, T, Hv]`.
        initial_state: `[sequences, Hv, K, V]`, or None for zeros.
        cu_seqlens: `[sequences + 1]`, rising from 0, for sequences that lie end to end in a batch of 1. Tokens past the
            last offset give zeros.
        scale: `K ** -0.5` by default.
        l2norm_qk: applies `l2_norm` to q and k first.

    Returns:
        The output, of v's shape and q's dtype, and the final states in float32 (float64 for float64).
    """
    return ops.gated_delta_rule.default(q, k, v, g, beta, initial_state, cu_seqlens, scale, l2norm_qk)


def gated_delta_rule_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    scale: float | None = None,
    l2norm_qk: bool = False,
) -> Tensor:
    """`gated_delta_rule` for decoding one token or several. It has no gradient, and returns the output.

    `state` is float32 (float64 for float64) `[B, Hv, K, V]`, and is advanced in place.
    """
    return ops.gated_delta_rule_step.default(q, k, v, g, beta, state, scale, l2norm_qk)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale, ctx.l2norm_qk = inputs
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grad: Tensor | None, grad_state: Tensor | None) -> tuple[Tensor | None, ...]:
    tensors = ctx.saved_tensors
    if torch.is_grad_enabled():
        inputs = *tensors, ctx.scale, ctx.l2norm_qk
        return differentiate_reference(reference.gated_delta_rule, inputs, [grad, grad_state], ctx.needs_input_grad)
    grad = torch.zeros_like(tensors[2]) if grad is None else grad
    found = ops._gated_delta_rule_backward.default(grad, grad_state, *tensors, ctx.scale, ctx.l2norm_qk)
    return tuple(found[i] if needed else None for i, needed in enumerate(ctx.needs_input_grad))


gradient(ops.gated_delta_rule.default, _save, _backward)
for _op in (ops.gated_delta_rule, ops.gated_delta_rule_step):
    autocast(_op.default, lower=("q", "k", "v"))
