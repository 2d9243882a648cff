"""Random numbers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Generator, Tensor

from ..._runtime.family import Family
from ..._runtime.library import ops
from ..._runtime.records import GPU_DTYPES, OURS
from ..arguments import as_rng, unrecorded

__all__ = ["rand_bernoulli", "rand_uniform", "randn", "randn_truncated", "xavier_init"]

family = Family(__name__)

Size = Sequence[int]


def _draw(name: str, rng: Any, size: Size | None, generator: Generator | None, device: Any, *options: Any) -> Tensor:
    if size is None and not isinstance(rng, Tensor):
        rng, size = None, rng
    if not isinstance(size, Sequence):
        raise RuntimeError(f"brotensor::{name}: size must be a sequence of integers, got {size!r}")
    if rng is not None and device is not None and torch.empty(0, device=device).device != rng.device:
        raise RuntimeError(f"brotensor::{name}: device must be that of rng, which is {rng.device}, got {device}")
    return getattr(ops, name).default(as_rng(name, rng, generator, device), size, *options)


def rand_uniform(
    rng: Tensor | Size | None = None,
    size: Size | None = None,
    dtype: torch.dtype | None = None,
    *,
    generator: Generator | None = None,
    device: Any = None,
) -> Tensor:
    """Uniform values from 0 up to 1, with the same bits on every device. They stay below 1 in half types too.

    Args:
        rng: int64 `[key, counter]` on the device to draw on. It is only read, so use a new key for each draw. It may be
            left out, as in `rand_uniform((2, 3))`: then a key is drawn from `generator`.
        size: the result's shape.
        dtype: float32 by default, or a half type.
        generator: torch's default one for the device if None. Passing one breaks a compiled graph.
        device: where to draw without an rng.
    """
    return _draw("rand_uniform", rng, size, generator, device, dtype)


def randn(
    rng: Tensor | Size | None = None,
    size: Size | None = None,
    dtype: torch.dtype | None = None,
    *,
    generator: Generator | None = None,
    device: Any = None,
) -> Tensor:
    """Standard normal values, of at most 6.4 in size. The arguments are as for `rand_uniform`."""
    return _draw("randn", rng, size, generator, device, dtype)


def rand_bernoulli(
    rng: Tensor | Size | None = None,
    size: Size | None = None,
    p: float = 0.5,
    dtype: torch.dtype | None = None,
    *,
    generator: Generator | None = None,
    device: Any = None,
) -> Tensor:
    """1 where `rand_uniform` in float32 is below p, and else 0. The dtype may also be bool or an integer one.

    The other arguments are as there. With no rng, pass p and the dtype by keyword: `rand_bernoulli((2, 3), p=0.1)`.
    """
    return _draw("rand_bernoulli", rng, size, generator, device, p, dtype)


def randn_truncated(
    rng: Tensor | Size | None = None,
    size: Size | None = None,
    low: float = -2.0,
    high: float = 2.0,
    dtype: torch.dtype | None = None,
    *,
    generator: Generator | None = None,
    device: Any = None,
) -> Tensor:
    """`randn` given that it lies from low to high. A bound may be infinite, and the nearer one up to 10,000 from 0.

    The other arguments are as for `rand_uniform`. With no rng, pass the bounds by keyword.
    """
    return _draw("randn_truncated", rng, size, generator, device, low, high, dtype)


def xavier_init(
    weight: Tensor, rng: Tensor | None = None, gain: float = 1.0, *, generator: Generator | None = None
) -> Tensor:
    """Fills a weight `[out, in, ...]` from the distribution of `nn.init.xavier_uniform_`, and returns it.

    `gain` multiplies the bounds. `rng` and `generator` are as for `rand_uniform`.
    """
    ops.xavier_init.default(unrecorded(weight), as_rng("xavier_init", rng, generator, weight.device), gain)
    return weight


family.declare(*__all__, cpu=OURS, gpu=OURS, dtypes=GPU_DTYPES)
