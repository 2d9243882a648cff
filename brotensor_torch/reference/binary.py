from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._shared import wide


def _apply(
    function: Callable[..., Tensor], self: Tensor, other: Any, out: Tensor | None, floating: bool = False, **alpha: Any
) -> Any:
    dtype = torch.result_type(self, other)
    if floating and not dtype.is_floating_point:
        dtype = torch.get_default_dtype()
    if dtype.is_floating_point:
        dtype = torch.promote_types(dtype, torch.float32)
    if alpha and not isinstance(other, Tensor) and dtype.is_floating_point:
        other = other * alpha.pop("alpha")  # torch.compile drops an alpha beside a number
    result = function(self.to(dtype), other.to(dtype) if isinstance(other, Tensor) else other, **alpha)
    if out is None:
        return result
    out.copy_(result)
    return None


def add(self: Tensor, other: Tensor | float, *, alpha: float = 1, out: Tensor | None = None) -> Tensor | None:
    return _apply(torch.add, self, other, out, alpha=alpha)


def sub(self: Tensor, other: Tensor | float, *, alpha: float = 1, out: Tensor | None = None) -> Tensor | None:
    return _apply(torch.sub, self, other, out, alpha=alpha)


def mul(self: Tensor, other: Tensor | float, *, out: Tensor | None = None) -> Tensor | None:
    return _apply(torch.mul, self, other, out)


def div(self: Tensor, other: Tensor | float, *, out: Tensor | None = None) -> Tensor | None:
    return _apply(torch.div, self, other, out, floating=True)


def add_(self: Tensor, other: Tensor | float, *, alpha: float = 1) -> None:
    add(self, other, alpha=alpha, out=self)


def sub_(self: Tensor, other: Tensor | float, *, alpha: float = 1) -> None:
    sub(self, other, alpha=alpha, out=self)


def mul_(self: Tensor, other: Tensor | float) -> None:
    mul(self, other, out=self)


def div_(self: Tensor, other: Tensor | float) -> None:
    div(self, other, out=self)


def _monomial(
    a: Tensor, b: Tensor | None, divisor: Tensor | None, power: int, factor: float, dtype: torch.dtype
) -> Tensor:
    result = a.double() if dtype == torch.float64 else wide(a)
    for _ in range(power):
        result = result / (1 if divisor is None else wide(divisor))
    return (result if b is None else result * wide(b)) * factor
