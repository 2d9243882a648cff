"""Turns what the Python functions accept into what the ops take."""

from collections.abc import Sequence

import torch
from torch import Tensor

# An integer for each axis, or one for all.
Sizes = int | Sequence[int]


def as_count(value: Tensor | int) -> Tensor:
    """A number as a 0-d CPU tensor, in the one way that does not recompile for each new value."""
    return value if isinstance(value, Tensor) else torch.ones((), dtype=torch.int64, device="cpu") * value


def as_real(value: Tensor | float) -> Tensor:
    """The same for a real number."""
    return value if isinstance(value, Tensor) else torch.ones((), dtype=torch.float64, device="cpu") * value


def unrecorded(t: Tensor) -> Tensor:
    """For a write that autograd must not see. Under `torch.no_grad()` instead, it would make a block with no result,
    which an exported program can be saved with but not loaded with."""
    return t.detach() if isinstance(t, Tensor) and t.requires_grad else t


def as_rng(op: str, rng: Tensor | None, generator: torch.Generator | None, device: torch.device | None) -> Tensor:
    """The given stream, or a new one from the generator, or from the device's default generator."""
    if rng is not None and generator is not None:
        raise RuntimeError(f"brotensor::{op}: generator must be None when rng is given, got {generator}")
    if rng is not None:
        return rng
    if generator is None:
        return torch.randint(2**62, (2,), device=device)
    return torch.randint(2**62, (2,), generator=generator, device=generator.device).to(device or generator.device)


def _as_operand(value: Tensor | float, tensor: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if tensor.is_floating_point():
        dtype = torch.float64 if tensor.dim() else tensor.dtype
    elif isinstance(value, float):
        dtype = torch.get_default_dtype()
    elif isinstance(value, bool):
        dtype = torch.bool
    else:
        dtype = torch.int64 if tensor.dim() or tensor.dtype == torch.bool else tensor.dtype
    return torch.ones((), dtype=dtype, device="cpu") * value


def as_operands(op: str, a: Tensor | float, b: Tensor | float, names: tuple[str, str]) -> tuple[Tensor, Tensor]:
    """Of a binary op. A number becomes the 0-d CPU tensor that promotes as it does."""
    for name, value in ((names[0], a), (names[1], b)):
        if not isinstance(value, (Tensor, int, float, torch.SymInt, torch.SymFloat)):
            raise RuntimeError(f"brotensor::{op}: {name} must be a tensor or a real number, got {value!r}")
    if isinstance(a, Tensor):
        return a, _as_operand(b, a)
    if not isinstance(b, Tensor):
        raise RuntimeError(f"brotensor::{op}: {names[0]} or {names[1]} must be a tensor, got {a} and {b}")
    return _as_operand(a, b), b
