import math
from typing import Any

from torch import Tensor

from .._library import autocast, gradient, gradient_through, ops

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


def _as_matrix(t: Tensor) -> Tensor:
    return t.reshape(math.prod(t.shape[:-1]), t.shape[-1])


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
    rows = _as_matrix(grad)
    if ctx.needs_input_grad[0]:
        grad_x = ops.linear(grad, weight.t())
    if ctx.needs_input_grad[1]:
        # The product has its first operand's dtype, and a float32 weight must not get a half gradient.
        wide = rows.to(ctx.weight_dtype) if ctx.weight_dtype.itemsize > rows.itemsize else rows
        grad_weight = ops.linear(wide.t(), _as_matrix(x).t())
    if ctx.needs_input_grad[2]:
        grad_bias = rows.sum(0, dtype=ctx.bias_dtype if ctx.bias_dtype.itemsize > rows.itemsize else None)
    return grad_x, grad_weight, grad_bias, None


gradient(ops._linear_forward.default, _save, _backward)
gradient_through(ops.linear.default, lambda *args: ops._linear_forward(*args)[0])
autocast(ops.linear.default, lower=("x", "weight", "bias"))
