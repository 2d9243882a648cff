"""The gated delta rule."""

import torch
from torch import Tensor

from ..._runtime.autograd import Grads, Saved, differentiate_reference
from ..._runtime.family import Family
from ..._runtime.library import ops
from ..._runtime.records import OURS, Backward, Call, lower

__all__ = ["gated_delta_rule", "gated_delta_rule_step"]

family = Family(__name__)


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
        g: `[B, T, Hv]`, the logarithm of the decay; or `[B, T, Hv, K]`, for each row of the state, as in Kimi Linear.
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


_WITH_GRADIENTS = "q", "k", "v", "g", "beta", "initial_state"


def _backward(saved: Saved, grad: Tensor | None, grad_state: Tensor | None) -> Grads:
    if torch.is_grad_enabled():
        return differentiate_reference(saved, grad, grad_state)
    grad = torch.zeros_like(saved.v) if grad is None else grad
    found = ops._gated_delta_rule_backward.default(grad, grad_state, *saved.arguments())
    return dict(zip(_WITH_GRADIENTS, found, strict=True))


def _multiply_adds(call: Call) -> int:
    """Each token reads the state with its key, adds to it, and reads it with its query."""
    return 3 * call.v.numel() * call.k.shape[-1]


family.declare(
    "gated_delta_rule",
    cpu=OURS,
    gpu=OURS,
    gradient=Backward(_WITH_GRADIENTS, _backward, saves="inputs", results=("out", "state"), twice=True),
    autocast=lower("q", "k", "v"),
    multiply_adds=_multiply_adds,
)
family.declare("gated_delta_rule_step", cpu=OURS, gpu=OURS, autocast=lower("q", "k", "v"), multiply_adds=_multiply_adds)
family.declare("_gated_delta_rule_backward", cpu=OURS, gpu=OURS, multiply_adds=lambda call: 2 * _multiply_adds(call))
