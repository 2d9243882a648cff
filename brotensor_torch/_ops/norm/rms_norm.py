"""Norms of rows."""

from typing import Any

import torch
from torch import Tensor

from ..._runtime.autograd import Grads, Saved
from ..._runtime.family import Family
from ..._runtime.library import ops
from ..._runtime.records import OURS, Backward, Through, promote
from ..._runtime.reference import reference_of

__all__ = ["add_rms_norm", "l2_norm", "pixel_norm", "rms_norm"]

family = Family(__name__)


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, weight_offset: float = 0.0) -> Tensor:
    """`x * rsqrt(mean(x ** 2) + eps) * (weight + weight_offset)`, over the last dimension.

    Args:
        x: `[..., width]`.
        weight: `[width]`, or None for ones.
        eps: at least 0.
        weight_offset: 1 for Gemma's norms. It needs a weight.
    """
    return ops.rms_norm.default(x, weight, eps, weight_offset)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6, weight_offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    """`rms_norm(x + residual)` and `x + residual`, in one pass.

    Both have x's dtype, and the norm is taken before the sum is rounded. Under autocast a half operand beside a
    float32 one is widened, so a float32 residual stream stays float32.

    Args:
        x: `[..., width]`.
        residual: of x's shape.
        weight: `[width]`, or None for ones.
        eps: at least 0.
        weight_offset: 1 for Gemma's norms. It needs a weight.
    """
    return ops.add_rms_norm.default(x, residual, weight, eps, weight_offset)


def pixel_norm(x: Tensor, eps: float = 1e-8) -> Tensor:
    """StyleGAN's `x * rsqrt(mean(x ** 2) + eps)`, over the last dimension. Twice differentiable."""
    return ops.pixel_norm.default(x, eps)


def l2_norm(x: Tensor, eps: float = 1e-6) -> Tensor:
    """`x * rsqrt(sum(x ** 2) + eps)`, over the last dimension. eps is at least 0."""
    return ops.l2_norm.default(x, eps)


def _rms_norm_saves(call: Saved) -> tuple[str, ...]:
    return "x" if call.residual is None else "total", "weight", "rstd"


def _rms_norm_backward(saved: Saved, grad: Tensor | None, grad_total: Tensor | None) -> Grads:
    has_residual = hasattr(saved, "total")
    x, rstd = saved.total if has_residual else saved.x, saved.rstd
    backward: Any = ops._rms_norm_backward.default
    if torch.is_grad_enabled():
        # A second derivative is coming, so this is left to autograd, with an rstd that depends on x.
        backward = reference_of("_rms_norm_backward")
        _, _, rstd = reference_of("_rms_norm_forward")(x, None, None, saved.eps, 0)
    grad_x, grad_weight = backward(
        torch.zeros_like(x) if grad is None else grad,
        grad_total if has_residual else None,
        x,
        saved.weight,
        rstd,
        saved.weight_offset,
        saved.needs("weight"),
    )
    return {"x": grad_x, "residual": grad_x, "weight": grad_weight}


def _rms_norm(x: Tensor, weight: Tensor | None, eps: float, weight_offset: float) -> Tensor:
    return ops._rms_norm_forward.default(x, None, weight, eps, weight_offset)[0]


def _add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, weight_offset: float) -> Any:
    return ops._rms_norm_forward.default(x, residual, weight, eps, weight_offset)[:2]


def _pixel_norm(x: Tensor, eps: float) -> Tensor:
    return ops._rms_norm_forward.default(x, None, None, eps, 0.0, True)[0]


def _l2_norm(x: Tensor, eps: float) -> Tensor:
    return ops._l2_norm_forward.default(x, eps)[0]


def _l2_norm_backward(saved: Saved, grad: Tensor) -> Tensor:
    return ops._l2_norm_backward.default(grad, saved.x, saved.rstd)


family.declare("rms_norm", cpu=OURS, gpu=OURS, gradient=Through(("x", "weight"), _rms_norm, twice=True))
family.declare(
    "add_rms_norm",
    cpu=OURS,
    gpu=OURS,
    gradient=Through(("x", "residual", "weight"), _add_rms_norm, twice=True),
    autocast=promote("x", "residual"),
)
family.declare("pixel_norm", cpu=OURS, gpu=OURS, gradient=Through(("x",), _pixel_norm, twice=True))
family.declare(
    "_rms_norm_forward",
    cpu=OURS,
    gpu=OURS,
    gradient=Backward(
        ("x", "residual", "weight"), _rms_norm_backward, saves=_rms_norm_saves, results=("y", "total"), extras=("rstd",)
    ),
)
family.declare("l2_norm", cpu=OURS, gpu=OURS, gradient=Through(("x",), _l2_norm))
family.declare(
    "_l2_norm_forward",
    cpu=OURS,
    gpu=OURS,
    gradient=Backward(("x",), _l2_norm_backward, saves=("x", "rstd"), extras=("rstd",)),
)
family.declare("_rms_norm_backward", "_l2_norm_backward", cpu=OURS, gpu=OURS)
