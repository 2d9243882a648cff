"""The networks pass NumPy's numbers, and short forms of the padding."""

import numbers
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..._runtime.fallback import promised_results
from ..._runtime.library import ops
from ..._runtime.reference import reference_of


def integers(op: str, name: str, value: Any, lengths: Sequence[int]) -> list[int]:
    """As many as the last of `lengths`; each of fewer is repeated."""
    listed = list(value) if isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1 else [value]
    if len(listed) not in lengths or not all(isinstance(item, numbers.Integral) for item in listed):
        forms = "".join(f" or {length}" for length in lengths[1:])
        raise RuntimeError(f"brotensor::{op}: {name} must be one integer{forms}, got {value!r}")
    return [int(item) for item in listed for _ in range(lengths[-1] // len(listed))]


def number(value: float | None) -> float | None:
    return None if value is None else float(value)


def call(name: str, impl: str, x: Tensor, *args: Any) -> Tensor:
    op = getattr(ops, name).default
    if impl == "cuda":
        return op(x, *args)
    if impl != "ref":
        raise RuntimeError(f"brotensor::{name}: impl must be cuda or ref, got {impl!r}")
    promised_results(op, (x, *args), {})  # which checks the arguments
    return reference_of(name)(x, *args).to(x.dtype)
