"""Norms of rows."""

from typing import Any

import torch
from torch import Tensor

from ..._runtime.library import autocast, gradient, gradient_through, ops
from . import reference

__all__ = ["add_rms_norm", "l2_norm", "pixel_norm", "rms_norm"]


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


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, residual, weight, ctx.eps, ctx.weight_offset, _ = inputs
    _, total, rstd = output
    ctx.added = residual is not None
    ctx.mark_non_differentiable(*((rstd,) if ctx.added else (total, rstd)))
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(total if ctx.added else x, weight, rstd)


def _backward(ctx: Any, grad: Tensor | None, grad_total: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    x, weight, rstd = ctx.saved_tensors
    weight_grad = ctx.needs_input_grad[2]
    backward: Any = ops._rms_norm_backward
    if torch.is_grad_enabled():
        # A second derivative is coming, so this is left to autograd, with an rstd that depends on x.
        backward, rstd = reference._rms_norm_backward, reference._rms_norm_forward(x, None, None, ctx.eps, 0)[2]
    grad_x, grad_weight = backward(
        torch.zeros_like(x) if grad is None else grad,
        grad_total if ctx.added else None,
        x,
        weight,
        rstd,
        ctx.weight_offset,
        weight_grad,
    )
    return (
        grad_x,
        grad_x if ctx.added else None,
        grad_weight if weight_grad else None,
        *[None] * (len(ctx.needs_input_grad) - 3),
    )


def _save_l2(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(inputs[0], output[1])


def _l2_backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, None]:
    return ops._l2_norm_backward.default(grad, *ctx.saved_tensors), None


gradient(ops._l2_norm_forward.default, _save_l2, _l2_backward)
gradient_through(ops.l2_norm.default, lambda *args: ops._l2_norm_forward.default(*args)[0])
gradient(ops._rms_norm_forward.default, _save, _backward)
gradient_through(ops.rms_norm.default, lambda x, *rest: ops._rms_norm_forward.default(x, None, *rest)[0])
gradient_through(ops.pixel_norm.default, lambda x, eps: ops._rms_norm_forward.default(x, None, None, eps, 0.0, True)[0])
gradient_through(ops.add_rms_norm.default, lambda *args: ops._rms_norm_forward.default(*args)[:2])
autocast(ops.add_rms_norm.default, promote=("x", "residual"))
