"""Arithmetic on two operands."""

from torch import Tensor

from ..._runtime.library import AUTOCAST, fusible, ops
from ..arguments import as_operands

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


fusible(*__all__, "_monomial")
# Type promotion does that already, so it needs no kernel.
AUTOCAST.update(dict.fromkeys(("add", "sub", "mul", "div"), "promote"))
