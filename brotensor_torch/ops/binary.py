"""Arithmetic on two operands."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._arguments import as_operands
from .._library import AUTOCAST, fusible, gradient, ops
from ._gradients import product, summed_to, wide_dtype

__all__ = ["add", "add_", "div", "div_", "mul", "mul_", "sub", "sub_"]

Operand = Tensor | float


def _call(name: str, self: Operand, other: Operand, out: Tensor | None, **alpha: float) -> Tensor:
    overloads = getattr(ops, name)
    if out is not None:
        overloads.out(*as_operands(name, self, other, ("self", "other")), out=out, **alpha)
        return out
    if isinstance(self, Tensor):
        return (overloads.Tensor if isinstance(other, Tensor) else overloads.Scalar)(self, other, **alpha)
    return overloads.Tensor(*as_operands(name, self, other, ("self", "other")), **alpha)


def add(self: Operand, other: Operand, *, alpha: float = 1, out: Tensor | None = None) -> Tensor:
    """`self + alpha * other`, with torch's broadcasting and type promotion. Either operand may be a number.

    Args:
        alpha: an integer, if the result is.
        out: receives the result, and must have its shape already. A call with it has no gradient.
    """
    return _call("add", self, other, out, alpha=alpha)


def sub(self: Operand, other: Operand, *, alpha: float = 1, out: Tensor | None = None) -> Tensor:
    """`self - alpha * other`. The arguments are as for `add`, but not bool."""
    return _call("sub", self, other, out, alpha=alpha)


def mul(self: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """`self * other`. The arguments are as for `add`."""
    return _call("mul", self, other, out)


def div(self: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """`self / other`, which for integers has the default floating dtype. The arguments are as for `add`."""
    return _call("div", self, other, out)


def add_(self: Tensor, other: Operand, *, alpha: float = 1) -> Tensor:
    """`add` in place, with no gradient. Returns self."""
    (ops.add_.Tensor if isinstance(other, Tensor) else ops.add_.Scalar)(self, other, alpha=alpha)
    return self


def sub_(self: Tensor, other: Operand, *, alpha: float = 1) -> Tensor:
    """`sub` in place, with no gradient. Returns self."""
    (ops.sub_.Tensor if isinstance(other, Tensor) else ops.sub_.Scalar)(self, other, alpha=alpha)
    return self


def mul_(self: Tensor, other: Operand) -> Tensor:
    """`mul` in place, with no gradient. Returns self."""
    (ops.mul_.Tensor if isinstance(other, Tensor) else ops.mul_.Scalar)(self, other)
    return self


def div_(self: Tensor, other: Operand) -> Tensor:
    """`div` in place, with no gradient. Returns self."""
    (ops.div_.Tensor if isinstance(other, Tensor) else ops.div_.Scalar)(self, other)
    return self


def _term(
    ctx: Any, i: int, a: Tensor, b: Tensor | None = None, divisor: Tensor | None = None, power: int = 0, factor: Any = 1
) -> Tensor | None:
    """The gradient of input i, which is `factor * a * b / divisor ** power` at the result's shape, rounded once."""
    if not ctx.needs_input_grad[i]:
        return None
    shape, dtype = ctx.forms[i]
    if b is None and divisor is None and factor == 1:
        return summed_to(a, shape, dtype)
    # A float64 input of a narrower result is 0-d, and may be on the CPU beside a device that lacks float64.
    wide = torch.promote_types(ctx.dtype, torch.float32)
    whole = ctx.shape == shape and torch.float64 not in (dtype, wide)
    result = dtype if whole else wide
    if b is not None and divisor is None and factor == 1 and a.dtype == b.dtype == result:
        return summed_to(ops.mul.Tensor(a, b), shape, dtype)
    return summed_to(ops._monomial.default(a, b, divisor, power, factor, result), shape, dtype)


def _describe(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.forms = [(t.shape, t.dtype) if isinstance(t, Tensor) else None for t in inputs]
    ctx.shape, ctx.dtype = output.shape, output.dtype


def _save_alpha(sign: int, ctx: Any, inputs: tuple[Any, ...], keyword_only_inputs: Any, output: Tensor) -> None:
    _describe(ctx, inputs, output)
    ctx.factor = sign * keyword_only_inputs["alpha"]


def _sum_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _term(ctx, 0, grad), _term(ctx, 1, grad, factor=ctx.factor)


def _save_factors(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    _describe(ctx, inputs, output)
    self, other = inputs
    ctx.save_for_backward(self if other.requires_grad else None, other if self.requires_grad else None)


def _product_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    self, other = ctx.saved_tensors
    # The other is the more often broadcast. Summed first, its product leaves its memory to self's.
    grad_other = _term(ctx, 1, grad, self)
    return _term(ctx, 0, grad, other), grad_other


def _save_fraction(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    _describe(ctx, inputs, output)
    self, other = inputs
    ctx.save_for_backward(self if other.requires_grad else None, other)


def _fraction_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    self, other = ctx.saved_tensors
    grad_other = _term(ctx, 1, self, grad, other, 2, -1)
    return _term(ctx, 0, grad, None, other, 1), grad_other


def _save_number(ctx: Any, inputs: tuple[Tensor, float], output: Tensor) -> None:
    ctx.number = inputs[1]


def _save_monomial(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _describe(ctx, inputs, output)
    *tensors, ctx.power, ctx.factor, _ = inputs
    ctx.save_for_backward(*tensors)


def _monomial_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (a, b, divisor), power, factor = ctx.saved_tensors, ctx.power, ctx.factor
    grad_divisor = None
    if ctx.needs_input_grad[2]:
        rest = grad if b is None else product(grad, b, wide_dtype(grad))
        grad_divisor = _term(ctx, 2, a, rest, divisor, power + 1, -power * factor)
    grad_a, grad_b = _term(ctx, 0, grad, b, divisor, power, factor), _term(ctx, 1, grad, a, divisor, power, factor)
    return grad_a, grad_b, grad_divisor, None, None, None


for _sum, _sign in ((ops.add, 1), (ops.sub, -1)):
    gradient(_sum.Tensor, partial(_save_alpha, _sign), _sum_backward)
    gradient(_sum.Scalar, partial(_save_alpha, _sign), _sum_backward)
gradient(ops.mul.Tensor, _save_factors, _product_backward)
gradient(ops.div.Tensor, _save_fraction, _fraction_backward)
gradient(ops.mul.Scalar, _save_number, lambda ctx, grad: (ops.mul.Scalar(grad, ctx.number), None))
gradient(ops.div.Scalar, _save_number, lambda ctx, grad: (ops.div.Scalar(grad, ctx.number), None))
gradient(ops._monomial.default, _save_monomial, _monomial_backward)

fusible(*__all__, "_monomial")
# Type promotion does that already, so it needs no kernel.
AUTOCAST.update(dict.fromkeys(("add", "sub", "mul", "div"), "promote"))
