"""Resizing and average pooling."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..._runtime.library import gradient, ops
from ..arguments import Sizes
from ..gradients import linear_map

__all__ = [
    "adaptive_avg_pool2d",
    "convex_upsample",
    "downsample_avg_2x",
    "interp2d",
    "resample1d",
    "upsample_bilinear_2x",
    "upsample_nearest_2x",
]


def _listed(size: Sizes) -> Sequence[int]:
    """torch expands one number for an `int[2]`, but not for a `SymInt[2]`."""
    return size if isinstance(size, Sequence) else [size]


def interp2d(x: Tensor, size: Sizes, mode: str = "bilinear", align_corners: bool = False) -> Tensor:
    """`F.interpolate` on `[N, C, H, W]`, without antialiasing.

    Args:
        size: (height, width).
        mode: nearest, nearest-exact, bilinear, bicubic or area.
        align_corners: for bilinear and bicubic alone.
    """
    return ops.interp2d.default(x, _listed(size), mode, align_corners)


def resample1d(x: Tensor, length: int, mode: str = "linear") -> Tensor:
    """`F.interpolate` on `[N, C, L]`, by nearest, nearest-exact, linear or area. It does not low-pass first."""
    return ops.resample1d.default(x, length, mode)


def upsample_nearest_2x(x: Tensor) -> Tensor:
    """Repeats each pixel of `[N, C, H, W]` along both axes."""
    return ops.upsample_nearest_2x.default(x)


def upsample_bilinear_2x(x: Tensor) -> Tensor:
    """Bilinear `interp2d` of `[N, C, H, W]` to twice the height and the width, with corners not aligned."""
    return ops.upsample_bilinear_2x.default(x)


def downsample_avg_2x(x: Tensor) -> Tensor:
    """`F.avg_pool2d(x, 2)`: the mean of each 2×2 block. An odd last row or column is left out."""
    return ops.downsample_avg_2x.default(x)


def adaptive_avg_pool2d(x: Tensor, size: Sizes) -> Tensor:
    """`F.adaptive_avg_pool2d` on `[N, C, H, W]`, to (height, width)."""
    return ops.adaptive_avg_pool2d.default(x, _listed(size))


def convex_upsample(x: Tensor, weights: Tensor, factor: int, mode: str = "zeros") -> Tensor:
    """RAFT's upsampling: each new pixel is a softmax-weighted mean of its coarse pixel's 3×3 neighbours.

    The values are not scaled, so multiply a flow field by `factor` first.

    Args:
        x: `[N, C, H, W]`.
        weights: logits `[N, 9 * factor ** 2, H, W]`, whose channels are (neighbour, row, column).
        mode: how x is padded, as in `pad2d`.

    Returns:
        `[N, C, factor * H, factor * W]`.
    """
    return ops.convex_upsample.default(x, weights, factor, mode)


def _resized_by(mode: str) -> Any:
    return lambda grad, shape, *size: ops._resize(grad, shape[2:], mode, False, True)


def _resample_back(grad: Tensor, shape: Any, length: int, mode: str) -> Tensor:
    return ops._resize(grad.unsqueeze(2), (1, shape[2]), "bilinear" if mode == "linear" else mode, False, True).squeeze(
        2
    )


def _resize_back(
    grad: Tensor, shape: Any, size: Any, mode: str, align_corners: bool, transposed: bool = False
) -> Tensor:
    return ops._resize(grad, shape[2:], mode, align_corners, not transposed)


def _pool_back(grad: Tensor, shape: Any, size: Any) -> Tensor:
    if grad.shape[2] == grad.shape[3] == 1:
        return (grad / (shape[2] * shape[3])).expand(shape)
    return _resize_back(grad, shape, size, "area", False)


def _save_convex(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weights, *ctx.options = inputs
    ctx.save_for_backward(x, weights)


def _convex_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *ops._convex_upsample_backward(grad, *ctx.saved_tensors, *ctx.options), None, None


linear_map(ops.interp2d.default, _resize_back)
linear_map(ops._resize.default, _resize_back)
linear_map(ops.resample1d.default, _resample_back)
linear_map(ops.upsample_nearest_2x.default, _resized_by("nearest"))
linear_map(ops.upsample_bilinear_2x.default, _resized_by("bilinear"))
linear_map(ops.downsample_avg_2x.default, _resized_by("halves"))
linear_map(ops.adaptive_avg_pool2d.default, _pool_back)
gradient(ops.convex_upsample.default, _save_convex, _convex_backward)
