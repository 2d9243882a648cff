"""Pieces of backwards that several families use."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime.autograd import Grads, Saved
from .._runtime.library import defaults_of, ops
from .._runtime.records import Backward
from .._runtime.reference import reference_of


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


def next_derivative(function: str) -> Backward:
    """For an op that gives `grad` times a function's derivative at `x`. Its arguments are `order`, and one that names
    the function."""

    def backward(saved: Saved, outer: Tensor) -> Grads:
        options = {name: getattr(saved, name) for name in defaults_of(saved.op) if name not in ("grad", "x")}
        found: Grads = {}
        if saved.needs("grad"):
            found["grad"] = saved.op(outer, saved.x, **options)
        if saved.needs("x"):
            if saved.order == 2:
                raise NotImplementedError(f"brotensor: the function {options[function]!r} has no third derivative")
            found["x"] = saved.op(outer * saved.grad, saved.x, **options | {"order": 2})
        return found

    return Backward(("grad", "x"), backward, saves="inputs")


def linear_in(name: str, transpose: Callable[[Saved, Tensor], Tensor], saves: tuple[str, ...] = ()) -> Backward:
    """For an op that is linear in one argument. The gradient is the transposed map, and can be taken to any order."""
    return Backward((name,), transpose, saves=saves, twice=True)


def saves_other_factor(a: str, b: str) -> Callable[[Saved], list[str]]:
    """For a product: each factor is saved only if the other needs a gradient."""
    return lambda call: [name for name, other in ((a, b), (b, a)) if call.needs(other)]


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


def scaled_gradient(
    saved: Saved,
    name: str,
    grad: Tensor,
    factor: Any = 1,
    times: Tensor | None = None,
    divisor: Tensor | None = None,
    power: int = 0,
) -> Tensor | None:
    """`factor * grad * times / divisor ** power`, summed to an argument's shape and rounded once to its dtype.

    It is None if the argument needs no gradient. Under `torch.compile` the factor may be symbolic.
    """
    if not saved.needs(name):
        return None
    shape, dtype = saved.shape_of(name), saved.dtype_of(name)
    is_unscaled = divisor is None and isinstance(factor, int | float) and factor == 1
    if is_unscaled and times is None:
        return summed_to(grad, shape, dtype)

    # A float64 argument of a narrower result is 0-d, and may be on the CPU beside a device that lacks float64.
    wide = wide_dtype(grad)
    computed_in = dtype if grad.shape == shape and torch.float64 not in (dtype, wide) else wide
    # `mul` is a lighter kernel than `_monomial`.
    if divisor is None and times is None and grad.dtype == computed_in:
        term = ops.mul.Scalar(grad, factor)
    elif is_unscaled and times is not None and grad.dtype == times.dtype == computed_in:
        term = ops.mul.Tensor(grad, times)
    else:
        # The kernel divides its first operand, and `times / divisor ** 2` is finite where `1 / divisor ** 2` is not.
        first, second = (grad, times) if times is None or divisor is None else (times, grad)
        term = ops._monomial.default(first, second, divisor, power, factor, computed_in)
    return summed_to(term, shape, dtype)


def backward_op(name: str) -> Callable[..., Any]:
    """A backward op that has no gradient. If a second derivative is coming, its reference, which autograd follows."""
    return reference_of(name) if torch.is_grad_enabled() else getattr(ops, name).default
