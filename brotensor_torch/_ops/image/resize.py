"""Resizing and average pooling."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from ..._runtime.autograd import Grads, Saved
from ..._runtime.family import Family
from ..._runtime.library import ops
from ..._runtime.records import OURS, Backward
from ..arguments import Sizes
from ..gradients import linear_in

__all__ = [
    "adaptive_avg_pool2d",
    "convex_upsample",
    "downsample_avg_2x",
    "interp2d",
    "resample1d",
    "upsample_bilinear_2x",
    "upsample_nearest_2x",
]

family = Family(__name__)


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


def _transposed(saved: Saved, grad: Tensor, mode: str, align_corners: bool = False) -> Tensor:
    return ops._resize.default(grad, saved.shape_of("x")[2:], mode, align_corners, True)


def _interp_backward(saved: Saved, grad: Tensor) -> Tensor:
    return _transposed(saved, grad, saved.mode, saved.align_corners)


def _resize_backward(saved: Saved, grad: Tensor) -> Tensor:
    return ops._resize.default(grad, saved.shape_of("x")[2:], saved.mode, saved.align_corners, not saved.transposed)


def _resample_backward(saved: Saved, grad: Tensor) -> Tensor:
    """A signal is an image of one row."""
    mode = "bilinear" if saved.mode == "linear" else saved.mode
    return ops._resize.default(grad.unsqueeze(2), (1, saved.shape_of("x")[2]), mode, False, True).squeeze(2)


def _pool_backward(saved: Saved, grad: Tensor) -> Tensor:
    if grad.shape[2] == grad.shape[3] == 1:
        _, _, height, width = shape = saved.shape_of("x")
        return (grad / (height * width)).expand(shape)
    return _transposed(saved, grad, "area")


def _convex_backward(saved: Saved, grad: Tensor) -> Grads:
    grad_x, grad_weights = ops._convex_upsample_backward.default(grad, *saved.arguments())
    return {"x": grad_x, "weights": grad_weights}


def _declare(name: str, transpose: Callable[[Saved, Tensor], Tensor]) -> None:
    family.declare(name, cpu=OURS, gpu=OURS, gradient=linear_in("x", transpose))


_declare("interp2d", _interp_backward)
_declare("_resize", _resize_backward)
_declare("resample1d", _resample_backward)
_declare("upsample_nearest_2x", partial(_transposed, mode="nearest"))
_declare("upsample_bilinear_2x", partial(_transposed, mode="bilinear"))
_declare("downsample_avg_2x", partial(_transposed, mode="halves"))
_declare("adaptive_avg_pool2d", _pool_backward)
family.declare(
    "convex_upsample", cpu=OURS, gpu=OURS, gradient=Backward(("x", "weights"), _convex_backward, saves="inputs")
)
family.declare("_convex_upsample_backward", cpu=OURS, gpu=OURS)
