"""Resampling with FIR filters. Pairs are (x, y), and a padding is one number, (x, y) or (left, right, top, bottom)."""

from typing import Any

import torch
from torch import Tensor

from ..._ops.arguments import Sizes
from ._arguments import call, integers

__all__ = ["downsample2d", "filter2d", "setup_filter", "upfirdn2d", "upsample2d"]


# StyleGAN's own conv2d_resample imports these two by name.
def _parse_padding(padding: Sizes) -> list[int]:
    return integers("upfirdn2d", "padding", padding, (1, 2, 4))


def _get_filter_size(f: Tensor | None) -> tuple[int, int]:
    if f is not None and f.dim() not in (1, 2):
        raise RuntimeError(f"brotensor::upfirdn2d: f must be [taps] or [y taps, x taps], got shape {list(f.shape)}")
    return (1, 1) if f is None else (f.shape[-1], f.shape[0])


def setup_filter(
    f: Any,
    device: torch.device | str = "cpu",
    normalize: bool = True,
    flip_filter: bool = False,
    gain: float = 1,
    separable: bool | None = None,
) -> Tensor:
    """A float32 filter from a number, or taps along one or two axes. None is the identity.

    Args:
        normalize: whether to make the taps sum to 1.
        gain: of the filter as it is applied, along both axes.
        separable: whether one axis of taps stays so, or becomes its outer product. By default it stays from 8 taps on.
    """
    taps = torch.atleast_1d(torch.as_tensor(1 if f is None else f, dtype=torch.float32))
    if taps.dim() > (1 if separable else 2) or taps.numel() == 0:
        form = "[taps] to be separable" if separable else "[taps] or [y taps, x taps]"
        raise RuntimeError(f"brotensor::setup_filter: f must be {form}, got shape {list(taps.shape)}")
    if taps.dim() == 1 and not (len(taps) >= 8 if separable is None else separable):
        taps = torch.outer(taps, taps)
    if normalize and taps.sum() == 0:
        raise RuntimeError("brotensor::setup_filter: f must have a sum to normalise by, got 0")
    if gain < 0 and taps.dim() == 1:
        raise RuntimeError(f"brotensor::setup_filter: gain must be at least 0 for a separable filter, got {gain}")
    taps = taps / taps.sum() if normalize else taps
    taps = taps.flip(tuple(range(taps.dim()))) if flip_filter else taps
    return (taps * float(gain) ** (taps.dim() / 2)).to(device)


def upfirdn2d(
    x: Tensor,
    f: Tensor | None,
    up: Sizes = 1,
    down: Sizes = 1,
    padding: Sizes = 0,
    flip_filter: bool = False,
    gain: float = 1,
    impl: str = "cuda",
) -> Tensor:
    """The op of this name. A filter of None is the identity."""
    factors = (integers("upfirdn2d", name, value, (1, 2)) for name, value in (("up", up), ("down", down)))
    taps = x.new_ones(1, 1) if f is None else f
    return call("upfirdn2d", impl, x, taps, *factors, _parse_padding(padding), bool(flip_filter), float(gain))


def _centred(f: Tensor | None, padding: Sizes, before: list[int], after: list[int]) -> list[int]:
    """Adds half the filter to each side of a padding, with these corrections along x and y."""
    sides, taps = _parse_padding(padding), _get_filter_size(f)
    return [sides[i] + (taps[i // 2] + (after if i % 2 else before)[i // 2]) // 2 for i in range(4)]


def filter2d(
    x: Tensor, f: Tensor | None, padding: Sizes = 0, flip_filter: bool = False, gain: float = 1, impl: str = "cuda"
) -> Tensor:
    """Filters an image, which keeps its size but for `padding`."""
    return upfirdn2d(x, f, 1, 1, _centred(f, padding, [0, 0], [-1, -1]), flip_filter, gain, impl)


def upsample2d(
    x: Tensor,
    f: Tensor | None,
    up: Sizes = 2,
    padding: Sizes = 0,
    flip_filter: bool = False,
    gain: float = 1,
    impl: str = "cuda",
) -> Tensor:
    """Multiplies the size by `up`, and keeps the brightness. `padding` counts pixels of the result."""
    up = integers("upsample2d", "up", up, (1, 2))
    sides = _centred(f, padding, [factor - 1 for factor in up], [-factor for factor in up])
    return upfirdn2d(x, f, up, 1, sides, flip_filter, gain * up[0] * up[1], impl)


def downsample2d(
    x: Tensor,
    f: Tensor | None,
    down: Sizes = 2,
    padding: Sizes = 0,
    flip_filter: bool = False,
    gain: float = 1,
    impl: str = "cuda",
) -> Tensor:
    """Divides the size by `down`. `padding` counts pixels of the input."""
    down = integers("downsample2d", "down", down, (1, 2))
    sides = _centred(f, padding, [1 - factor for factor in down], [-factor for factor in down])
    return upfirdn2d(x, f, 1, down, sides, flip_filter, gain, impl)
