from typing import Any

import torch
from torch import Tensor

from .._library import autocast, gradient, gradient_through, ops
from ._gradients import as_matrix, bias_gradient

__all__ = ["linear"]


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


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, bias, ctx.activation = inputs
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
        return None, None, None, None
    grad_x = grad_weight = grad_bias = None

    if ctx.needs_input_grad[0]:
        grad_x = ops.linear(grad, weight.t())
    if ctx.needs_input_grad[1]:
        # The product has its first operand's dtype, and a float32 weight must not get a half gradient.
        rows = as_matrix(grad).to(torch.promote_types(ctx.weight_dtype, grad.dtype))
        grad_weight = ops.linear(rows.t(), as_matrix(x).t())
    if ctx.needs_input_grad[2]:
        grad_bias = bias_gradient(grad, ctx.bias_dtype)
    return grad_x, grad_weight, grad_bias, None


gradient(ops._linear_forward.default, _save, _backward)
gradient_through(ops.linear.default, lambda *args: ops._linear_forward(*args)[0])
autocast(ops.linear.default, lower=("x", "weight", "bias"))
