"""The norm at the end of Mamba 2's and the delta rule's layers."""

import torch
from torch import Tensor

from ..._runtime.autograd import Grads, Saved, differentiate_reference
from ..._runtime.family import Family
from ..._runtime.library import ops
from ..._runtime.records import OURS, Backward

__all__ = ["gated_rms_norm"]

family = Family(__name__)


def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor | None = None, eps: float = 1e-6, groups: int = 1, gate_first: bool = True
) -> Tensor:
    """`rms_norm(x * silu(gate)) * weight`, as in Mamba 2, rounded once. Twice differentiable.

    Args:
        x: `[..., features]`.
        gate: of x's shape.
        weight: `[features]`.
        eps: as in `rms_norm`.
        groups: a row is normed in this many equal parts.
        gate_first: with False it is `rms_norm(x) * weight * silu(gate)`, as in Qwen3.5.
    """
    return ops.gated_rms_norm.default(x, gate, weight, eps, groups, gate_first)


def _backward(saved: Saved, grad: Tensor) -> Grads:
    if torch.is_grad_enabled():
        return differentiate_reference(saved, grad)
    found = ops._gated_rms_norm_backward.default(grad, *saved.arguments(), saved.needs("weight"))
    return dict(zip(("x", "gate", "weight"), found, strict=True))


family.declare(
    "gated_rms_norm",
    cpu=OURS,
    gpu=OURS,
    gradient=Backward(("x", "gate", "weight"), _backward, saves="inputs", twice=True),
)
family.declare("_gated_rms_norm_backward", cpu=OURS, gpu=OURS)
