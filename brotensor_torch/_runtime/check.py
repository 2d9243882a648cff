"""Argument checks for what is written in Python. They read as those of csrc/host/check.h do."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

_HALVES = (torch.float16, torch.bfloat16)


def _text(part: Any) -> str:
    if isinstance(part, torch.dtype):
        return str(part).removeprefix("torch.")
    return str(list(part) if isinstance(part, tuple) else part)


class Check:
    """`main` is the op's main activations: floating, and the measure of the other arguments' device and dtype.

    A message is given in parts, which are formatted only on failure. Each check of a tensor lets None pass.
    """

    def __init__(self, op: str, name: str, main: Tensor) -> None:
        self._op, self._name, self._main = op, name, main
        self.given(**{name: main})
        is_float = main.dtype in (torch.float32, torch.float64, *_HALVES)
        self.that(is_float, name, "must be float32, float16, bfloat16 or float64, got ", main.dtype)

    def fail(self, name: str, *parts: Any) -> NoReturn:
        raise RuntimeError(f"brotensor::{self._op}: {name} {''.join(map(_text, parts))}")

    def that(self, condition: bool | torch.SymBool, name: str, *parts: Any) -> None:
        """A condition on sizes that cannot be decided while tracing becomes an assertion in the graph."""
        if isinstance(condition, torch.SymBool):
            condition = condition.node.expect_true("", 0)
        if not condition:
            self.fail(name, *parts)

    def given(self, **tensors: Tensor) -> None:
        for name, t in tensors.items():
            self.that(isinstance(t, Tensor), name, "must be a tensor, got ", t)

    def unsupported(self, name: str, value: Any, only: Any = None) -> None:
        """For an option of another package's signature that we lack."""
        if value is not only and (isinstance(value, Tensor) or value != only):
            shown = "a tensor" if isinstance(value, Tensor) else repr(value)
            raise NotImplementedError(
                f"brotensor::{self._op}: {name} is not supported, so it must be {only}, got {shown}"
            )

    def constant(self, name: str, t: Tensor) -> None:
        """It has no gradient, so asking for one must not give zeros."""
        if t.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError(
                f"brotensor::{self._op}: {name} requires a gradient, but this op has none for it; detach it"
            )

    def device(self, name: str, t: Tensor) -> None:
        device = self._main.device
        self.that(t.device == device, name, "must be on ", device, " like ", self._name, ", got ", t.device)

    def dtype(self, name: str, t: Tensor | None, dtype: torch.dtype, shape: Sequence[int] | None = None) -> None:
        if t is not None:
            self.device(name, t)
            self.that(t.dtype == dtype, name, "must be ", dtype, ", got ", t.dtype)
            self.shape(name, t, shape)

    def floating(self, name: str, t: Tensor | None, shape: Sequence[int] | None = None) -> None:
        """It has the main dtype, or one of the two is float32 and the other half."""
        if t is None:
            return
        self.device(name, t)
        main = self._main.dtype
        allowed = (main, *(_HALVES if main == torch.float32 else (torch.float32,) if main in _HALVES else ()))
        if t.dtype not in allowed:
            others = ("", " or float32", ", float16 or bfloat16")[len(allowed) - 1]
            self.fail(name, "must be ", main, others, " beside ", main, " ", self._name, ", got ", t.dtype)
        self.shape(name, t, shape)

    def broadcasts(self, name: str, t: Tensor | None, full: tuple[int, ...], form: str) -> None:
        """It is floating, and broadcasts to a shape whose dimensions `form` names."""
        if t is not None:
            self.floating(name, t)
            sizes = zip(t.shape[::-1], full[::-1], strict=False)
            for fits in (t.dim() <= len(full), *((size == 1) | (size == wanted) for size, wanted in sizes)):
                self.that(fits, name, "must broadcast to ", form, ", which is ", full, ", got shape ", t.shape)

    def rank(self, name: str, t: Tensor, rank: int, form: str) -> None:
        """`form` names the dimensions, as in "[B, L, E]"."""
        self.that(t.dim() == rank, name, "must be ", form, ", got shape ", t.shape)

    def shape(self, name: str, t: Tensor, shape: Sequence[int] | None) -> None:
        if shape is not None:
            for same in (t.dim() == len(shape), *(a == b for a, b in zip(t.shape, shape, strict=False))):
                self.that(same, name, "must have shape ", tuple(shape), ", got ", t.shape)
