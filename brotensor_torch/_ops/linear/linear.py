"""Matrix products."""

from typing import Any

import torch
from torch import Tensor

from ..._runtime.library import autocast, gradient, gradient_through, ops
from ..gradients import bias_gradient, summed_to, weight_gradient

__all__ = ["linear", "matmul"]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str = "none") -> Tensor:
    """`activation(x @ weight.T + bias)`, summed in float32 and rounded once, to x's dtype.

    A half weight beside float32 x is read as it is stored. Twice differentiable.

    Args:
        x: `[..., in]`.
        weight: `[out, in]`.
        bias: `[out]`.
        activation: "none", "relu", "gelu" (the tanh form), "gelu_exact", "silu" or "quick_gelu".
    """
    return ops.linear.default(x, weight, bias, activation)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`torch.matmul`, summed in float32 and rounded once, to a's dtype. Twice differentiable.

    Half types are fast on every CPU, and one operand may be half beside a float32 one.
    """
    return ops.matmul.default(a, b)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, bias, ctx.activation, _ = inputs
    ctx.weight_dtype, ctx.bias_dtype = weight.dtype, None if bias is None else bias.dtype
    ctx.set_materialize_grads(False)
    if ctx.activation == "none":
        ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(
        x if weight.requires_grad else None,
        weight if x.requires_grad else None,
        None if ctx.activation == "none" else output[1],
    )


def _backward(ctx: Any, grad: Tensor | None, grad_pre: Tensor | None) -> tuple[Tensor | None, ...]:
    x, weight, pre = ctx.saved_tensors
    if pre is not None and grad is not None:
        grad = ops._activation_backward(grad, pre, ctx.activation, 1)
    # The activation's argument has a gradient of its own only in a double backward.
    if pre is not None and grad_pre is not None:
        grad = grad_pre if grad is None else grad + grad_pre
    if grad is None:
        return (None,) * len(ctx.needs_input_grad)
    grad_x = grad_weight = grad_bias = None

    if ctx.needs_input_grad[0]:
        grad_x = ops.linear(grad, weight.t())
    if ctx.needs_input_grad[1]:
        grad_weight = weight_gradient(grad, x, ctx.weight_dtype)
    if ctx.needs_input_grad[2]:
        grad_bias = bias_gradient(grad, ctx.bias_dtype)
    return grad_x, grad_weight, grad_bias, None, None


def _save_factors(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    a, b = inputs
    ctx.forms = (a.shape, a.dtype), (b.shape, b.dtype)
    ctx.save_for_backward(a if b.requires_grad else None, b if a.requires_grad else None)


def _product_for(left: Tensor, right: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """The gradient of a batch of matrices. A sum over the batch is taken before anything is rounded."""
    if len(shape) == 2:
        return weight_gradient(left.mT, right, dtype)
    summed = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2]) != shape[:-2]
    left = left.to(torch.promote_types(left.dtype, torch.float32 if summed else dtype))
    return summed_to(ops.matmul(left, right), shape, dtype)


def _matmul_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    (a, b), ((a_shape, a_dtype), (b_shape, b_dtype)) = ctx.saved_tensors, ctx.forms
    # A vector is a matrix of one row on the left, and of one column on the right.
    as_left, as_right = (1, *a_shape) if len(a_shape) == 1 else a_shape, (*b_shape, 1) if len(b_shape) == 1 else b_shape
    grad = grad.unsqueeze(-1) if len(b_shape) == 1 else grad
    grad = grad.unsqueeze(-2) if len(a_shape) == 1 else grad
    return (
        None if b is None else _product_for(grad, b.view(as_right).mT, as_left, a_dtype).view(a_shape),
        None if a is None else _product_for(a.view(as_left).mT, grad, as_right, b_dtype).view(b_shape),
    )


gradient(ops.matmul.default, _save_factors, _matmul_backward)
autocast(ops.matmul.default, lower=("a", "b"))
gradient(ops._linear_forward.default, _save, _backward)
gradient_through(ops.linear.default, lambda *args: ops._linear_forward.default(*args)[0])
autocast(ops.linear.default, lower=("x", "weight", "bias"))
