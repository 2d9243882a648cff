"""Padding, cropping and sliding windows."""

import torch.nn.functional as F
from torch import Tensor

from ..._runtime.autograd import Saved
from ..._runtime.family import Family
from ..._runtime.library import ops
from ..._runtime.records import ATEN, OURS, Backward
from ..arguments import Sizes
from ..gradients import linear_in

__all__ = ["max_pool2d", "pad1d", "pad2d", "slice2d", "unfold2d"]

family = Family(__name__)


def pad1d(x: Tensor, padding: Sizes, mode: str = "zeros") -> Tensor:
    """`pad2d` for `[N, C, L]`, with the padding (left, right)."""
    return ops.pad1d.default(x, padding, mode)


def pad2d(x: Tensor, padding: Sizes, mode: str = "zeros") -> Tensor:
    """`F.pad` on `[N, C, H, W]`.

    Args:
        padding: (left, right, top, bottom), or one number for all. A negative one crops.
        mode: zeros, reflect or replicate.
    """
    return ops.pad2d.default(x, padding, mode)


def slice2d(x: Tensor, top: int, left: int, height: int, width: int) -> Tensor:
    """A copy of `x[:, :, top : top + height, left : left + width]`, which must lie inside the image."""
    return ops.slice2d.default(x, top, left, height, width)


def unfold2d(x: Tensor, kernel_size: Sizes, stride: Sizes = 1, padding: Sizes = 0, mode: str = "zeros") -> Tensor:
    """Each window of `pad2d(x, padding, mode)`, as a contiguous `[N, C, kH * kW, rows, columns]`.

    `kernel_size` and `stride` are (y, x). The values are those of `F.unfold`.
    """
    return ops.unfold2d.default(x, kernel_size, stride, padding, mode)


def max_pool2d(x: Tensor, kernel_size: Sizes, stride: Sizes = (), padding: Sizes = 0) -> tuple[Tensor, Tensor]:
    """`F.max_pool2d(..., return_indices=True)`. Pairs are (y, x), and the stride defaults to the kernel's size.

    Returns:
        The values, and for each its int64 place `y * W + x`. The first of equals wins, and NaN beats any number.
    """
    # An AOTInductor package cannot pass an empty list, and would hold the reference in the kernel's place.
    return ops.max_pool2d.default(x, kernel_size, kernel_size if stride in ((), []) else stride, padding)


def _pad2d_backward(saved: Saved, grad: Tensor) -> Tensor:
    _, _, height, width = saved.shape_of("x")
    return ops._fold2d(grad.unsqueeze(2), height, width, 1, 1, saved.padding, saved.mode)


def _pad1d_backward(saved: Saved, grad: Tensor) -> Tensor:
    """A signal is an image of one row."""
    length, padding = saved.shape_of("x")[2], [saved.padding[0], saved.padding[-1], 0, 0]
    return ops._fold2d(grad[:, :, None, None], 1, length, 1, 1, padding, saved.mode).squeeze(2)


def _slice_backward(saved: Saved, grad: Tensor) -> Tensor:
    _, _, height, width = saved.shape_of("x")
    # Our own padding is not symbolic.
    return F.pad(grad, (saved.left, width - saved.left - saved.width, saved.top, height - saved.top - saved.height))


_WINDOW = "kernel_size", "stride", "padding"


def _unfold_backward(saved: Saved, grad: Tensor) -> Tensor:
    return ops._fold2d(grad, *saved.shape_of("x")[2:], *saved.arguments(*_WINDOW), saved.mode)


def _fold_backward(saved: Saved, grad: Tensor) -> Tensor:
    return ops.unfold2d(grad, *saved.arguments(*_WINDOW), saved.mode)


def _max_pool_backward(saved: Saved, grad: Tensor) -> Tensor:
    return ops._max_pool2d_backward(grad, saved.indices, *saved.shape_of("x")[2:], *saved.arguments(*_WINDOW))


family.declare("pad1d", cpu=OURS, gpu=OURS, gradient=linear_in("x", _pad1d_backward))
family.declare("pad2d", cpu=OURS, gpu=OURS, gradient=linear_in("x", _pad2d_backward))
family.declare("slice2d", cpu=ATEN, gpu=ATEN, gradient=linear_in("x", _slice_backward))
family.declare("unfold2d", cpu=OURS, gpu=OURS, gradient=linear_in("x", _unfold_backward))
family.declare("_fold2d", cpu=OURS, gpu=OURS, gradient=linear_in("windows", _fold_backward))
family.declare(
    "max_pool2d",
    cpu=OURS,
    gpu=OURS,
    gradient=Backward(("x",), _max_pool_backward, saves=("indices",), extras=("indices",)),
)
family.declare("_max_pool2d_backward", cpu=OURS, gpu=OURS)
