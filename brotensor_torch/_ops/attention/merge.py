"""Joins attention over several sets of keys."""

import torch
from torch import Tensor

from ..._runtime.autograd import Grads, Saved, differentiate_reference
from ..._runtime.family import Family
from ..._runtime.library import ops
from ..._runtime.records import OURS, Backward

__all__ = ["merge_attention"]

family = Family(__name__)


def merge_attention(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    """Attention over two disjoint sets of keys together, from its results over each with `return_lse=True`.

    A part that saw no key changes nothing, whatever its result holds. Its log-sum-exp is -inf, or as flash-attn gives
    it, inf. Give sinks to only one of the parts. All four tensors get gradients.

    Args:
        out_a: `[B, L, H, D]` or `[total, H, D]`.
        lse_a: float32 `[B, H, L]` or `[H, total]`.
        out_b: like out_a. One of the two may be float32 and the other half, so a running result can stay wide.
        lse_b: like lse_a.

    Returns:
        The result, in out_a's dtype, and its log-sum-exp, which can be merged again.
    """
    return ops.merge_attention.default(out_a, lse_a, out_b, lse_b)


_PARTS = "out_a", "lse_a", "out_b", "lse_b"


def _backward(saved: Saved, grad: Tensor, grad_lse: Tensor) -> Grads:
    if torch.is_grad_enabled():
        return differentiate_reference(saved, grad, grad_lse)
    return dict(zip(_PARTS, ops._merge_attention_backward.default(grad, grad_lse, *saved.arguments()), strict=True))


family.declare(
    "merge_attention",
    cpu=OURS,
    gpu=OURS,
    gradient=Backward(_PARTS, _backward, saves="inputs", results=("out", "lse"), materialize_grads=True, twice=True),
)
family.declare("_merge_attention_backward", cpu=OURS, gpu=OURS)
