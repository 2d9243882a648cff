"""Arithmetic on two operands."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._runtime.autograd import Grads, Saved
from ..._runtime.family import Family
from ..._runtime.library import ops
from ..._runtime.records import FLOATS, INTEGERS, OURS, Backward, promote
from ..arguments import as_operands
from ..gradients import linear_in, product, saves_other_factor, scaled_gradient, wide_dtype

__all__ = ["add", "add_", "div", "div_", "mul", "mul_", "sub", "sub_"]

family = Family(__name__)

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
    # As an integer tensor, a number would wrap around beside a narrow one.
    self, other = (float(value) if isinstance(value, int) else value for value in (self, other))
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


def _sum_backward(sign: int, saved: Saved, grad: Tensor) -> Grads:
    return {
        "self": scaled_gradient(saved, "self", grad),
        "other": scaled_gradient(saved, "other", grad, sign * saved.alpha),
    }


def _product_backward(saved: Saved, grad: Tensor) -> Grads:
    # The other is the more often broadcast. Summed first, its product leaves its memory to self's.
    grad_other = scaled_gradient(saved, "other", grad, times=saved.self) if saved.needs("other") else None
    grad_self = scaled_gradient(saved, "self", grad, times=saved.other) if saved.needs("self") else None
    return {"self": grad_self, "other": grad_other}


def _quotient_backward(saved: Saved, grad: Tensor) -> Grads:
    grad_other = scaled_gradient(saved, "other", grad, -1, saved.self, saved.other, 2) if saved.needs("other") else None
    return {"self": scaled_gradient(saved, "self", grad, divisor=saved.other, power=1), "other": grad_other}


def _monomial_backward(saved: Saved, grad: Tensor) -> Grads:
    """The op is `factor * a * b / divisor ** power`."""
    a, b, divisor, power, factor = saved.arguments("a", "b", "divisor", "power", "factor")
    found = {
        "a": scaled_gradient(saved, "a", grad, factor, b, divisor, power),
        "b": scaled_gradient(saved, "b", grad, factor, a, divisor, power),
    }
    if saved.needs("divisor"):
        grad_times_b = grad if b is None else product(grad, b, wide_dtype(grad))
        found["divisor"] = scaled_gradient(saved, "divisor", grad_times_b, -power * factor, a, divisor, power + 1)
    return found


def _declare(
    name: str,
    backward: Callable[[Saved, Tensor], Grads],
    backward_with_number: Callable[[Saved, Tensor], Tensor],
    saves: Any = (),
    integers: tuple[torch.dtype, ...] = INTEGERS,
) -> None:
    declare = partial(family.declare, cpu=OURS, gpu=OURS, fusible=True, dtypes=FLOATS + integers)
    declare(
        f"{name}.Tensor", gradient=Backward(("self", "other"), backward, saves=saves, twice=True), autocast=promote()
    )
    declare(f"{name}.Scalar", gradient=linear_in("self", backward_with_number), autocast=promote())
    declare(f"{name}.out", autocast=promote())
    declare(f"{name}_.Tensor", f"{name}_.Scalar")


_declare("add", partial(_sum_backward, 1), lambda saved, grad: grad)
_declare("sub", partial(_sum_backward, -1), lambda saved, grad: grad, integers=INTEGERS[:-1])  # not bool
_declare(
    "mul",
    _product_backward,
    lambda saved, grad: ops.mul.Scalar(grad, saved.other),
    saves=saves_other_factor("self", "other"),
)
_declare(
    "div",
    _quotient_backward,
    lambda saved, grad: ops.div.Scalar(grad, saved.other),
    saves=lambda call: ("self", "other") if call.needs("other") else ("other",),
)
family.declare(
    "_monomial",
    cpu=OURS,
    gpu=OURS,
    gradient=Backward(("a", "b", "divisor"), _monomial_backward, saves="inputs"),
    fusible=True,
)
