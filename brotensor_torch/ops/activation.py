from typing import Any

from torch import Tensor

from .._library import autocast, gradient, ops

__all__ = ["swiglu"]


def swiglu(x: Tensor, other: Tensor | None = None) -> Tensor:
    """`silu(x) * other`, or with one tensor `silu(a) * b`, where a and b are the halves of its last dimension.

    Args:
        x: of any shape; alone, `[..., 2 * width]`.
        other: of x's shape.
    """
    return ops.swiglu.default(x, other)


def _save_gated(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _swiglu_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
    x, other = ctx.saved_tensors
    grad_x, grad_other = ops._swiglu_backward(grad, x, other)
    return grad_x, None if other is None else grad_other


def _save_derivative(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    grad, x, ctx.activation, ctx.order = inputs
    ctx.save_for_backward(grad, x)


def _next_derivative(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
    grad, x = ctx.saved_tensors
    grad_grad = grad_x = None
    if ctx.needs_input_grad[0]:
        grad_grad = ops._activation_backward(outer, x, ctx.activation, ctx.order)
    if ctx.needs_input_grad[1]:
        if ctx.order == 2:
            raise NotImplementedError(f"brotensor: the activation {ctx.activation!r} has no third derivative")
        grad_x = ops._activation_backward(outer * grad, x, ctx.activation, 2)
    return grad_grad, grad_x, None, None


gradient(ops.swiglu.default, _save_gated, _swiglu_backward)
gradient(ops._activation_backward.default, _save_derivative, _next_derivative)
autocast(ops.swiglu.default, promote=("x", "other"))
