"""Pieces of gradient formulas that several families use."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from .._runtime.library import gradient, ops


def differentiate_reference(
    reference: Callable[..., Any], inputs: Sequence[Any], grads: Sequence[Tensor | None], needed: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    """A backward under `create_graph=True`: autograd's gradients of `reference(*inputs)`, which it can differentiate.

    `grads` has an entry for each of the first results, and `needed` one for each of the first inputs.
    """
    wanted = [i for i, is_needed in enumerate(needed) if is_needed]
    # A view for each argument keeps the gradients apart where one derives from another, or is another.
    arguments = [value.view_as(value) if i in wanted else value for i, value in enumerate(inputs)]
    with torch._C._DisableAutocast():
        results = reference(*arguments)
        pairs = zip(results if isinstance(results, tuple) else (results,), grads, strict=False)
        used = [(result, grad) for result, grad in pairs if grad is not None and result.requires_grad]
        if not used:
            return (None,) * len(needed)
        outputs, upstream = zip(*used, strict=True)
        found = torch.autograd.grad(
            outputs, [arguments[i] for i in wanted], upstream, create_graph=True, materialize_grads=True
        )
    by_place = dict(zip(wanted, found, strict=True))
    return tuple(by_place.get(i) for i in range(len(needed)))


def as_matrix(t: Tensor) -> Tensor:
    return t.reshape(math.prod(t.shape[:-1]), t.shape[-1])


def bias_gradient(grad: Tensor, dtype: torch.dtype) -> Tensor:
    """The sum of the rows. A float32 bias beside half activations gets it unrounded."""
    return as_matrix(grad).sum(0, dtype=torch.promote_types(dtype, grad.dtype))


def weight_gradient(grad: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    """Of `linear(x, weight)`. A float32 weight beside half activations gets it unrounded."""
    if torch.promote_types(dtype, grad.dtype) == grad.dtype:
        return ops.linear(as_matrix(grad).t(), as_matrix(x).t())
    if grad.dtype != x.dtype:
        grad = grad.float()  # a GPU would round x to a half gradient's dtype
    return ops._linear_forward.default(as_matrix(grad).t(), as_matrix(x).t(), None, "none", True)[0]


def summed_to(grad: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """The gradient of an input that was broadcast. Autograd rounds it to `dtype`, and nothing rounds it before."""
    if grad.shape == shape:
        return grad
    added = grad.dim() - len(shape)
    dims = [d for d in range(grad.dim()) if d < added or shape[d - added] == 1]
    wide = grad.dtype if dtype == grad.dtype else wide_dtype(grad)
    return grad.sum(dims, dtype=wide).reshape(shape)


def derivatives_through(op: OpOverload) -> None:
    """The formula of `op(grad, x, function, order, ...)`, which is grad times a function's derivative at x."""

    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        grad, x, ctx.function, ctx.order, *ctx.rest = inputs
        ctx.save_for_backward(grad, x)

    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        grad, x = ctx.saved_tensors
        grad_grad = grad_x = None
        if ctx.needs_input_grad[0]:
            grad_grad = op(outer, x, ctx.function, ctx.order, *ctx.rest)
        if ctx.needs_input_grad[1]:
            if ctx.order == 2:
                raise NotImplementedError(f"brotensor: the function {ctx.function!r} has no third derivative")
            grad_x = op(outer * grad, x, ctx.function, 2, *ctx.rest)
        return grad_grad, grad_x, *[None] * (len(ctx.needs_input_grad) - 2)

    gradient(op, save, backward)


def linear_map(op: OpOverload, transpose: Callable[..., Tensor]) -> None:
    """The formula of an op that is linear in its one tensor: `transpose(grad, that tensor's shape, *the rest)`."""

    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, *ctx.rest = inputs
        ctx.shape = x.shape

    gradient(op, save, lambda ctx, grad: (transpose(grad, ctx.shape, *ctx.rest), *[None] * len(ctx.rest)))


def channel_sums(grad: Tensor, dim: int = 1) -> Tensor:
    """The gradient of a bias along `dim`, unrounded."""
    others = [d for d in range(grad.dim()) if d != dim % grad.dim()]
    return grad.sum(others, dtype=wide_dtype(grad)) if others else grad


def wide_dtype(t: Tensor) -> torch.dtype:
    return torch.promote_types(t.dtype, torch.float32)


def where_kept(values: Tensor, mask: Tensor) -> Tensor:
    """`values.where(mask, 0)`, which broadcast. It is ReLU's gradient, which on a CPU beats ATen's `where`."""
    return ops._activation_backward.default(*torch.broadcast_tensors(values, mask.to(values.dtype)), "relu", 1)


def product(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """`a * b`, of any floating dtypes, rounded once."""
    return ops._monomial.default(a, b, None, 0, 1, dtype)
