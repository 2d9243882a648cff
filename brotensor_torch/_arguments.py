"""Turns what the Python functions accept into what the ops take."""

import torch
from torch import Tensor


def as_count(value: Tensor | int) -> Tensor:
    """A number as a 0-d CPU tensor, in the one way that does not recompile for each new value."""
    return value if isinstance(value, Tensor) else torch.ones((), dtype=torch.int64, device="cpu") * value


def as_rng(op: str, rng: Tensor | None, generator: torch.Generator | None, device: torch.device) -> Tensor:
    """The given stream, or a new one from the generator, or from the device's default generator."""
    if rng is not None and generator is not None:
        raise RuntimeError(f"brotensor::{op}: generator must be None when rng is given, got {generator}")
    if rng is not None:
        return rng
    if generator is None:
        return torch.randint(2**62, (2,), device=device)
    return torch.randint(2**62, (2,), generator=generator, device=generator.device).to(device)
