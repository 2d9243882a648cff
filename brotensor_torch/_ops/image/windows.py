"""Padding, cropping and sliding windows."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..._runtime.library import gradient, ops
from ..arguments import Sizes
from ..gradients import linear_map

__all__ = ["max_pool2d", "pad1d", "pad2d", "slice2d", "unfold2d"]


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


def _unpad2d(grad: Tensor, shape: Any, padding: list[int], mode: str) -> Tensor:
    return ops._fold2d(grad.unsqueeze(2), *shape[2:], 1, 1, padding, mode)


def _unpad1d(grad: Tensor, shape: Any, padding: list[int], mode: str) -> Tensor:
    return _unpad2d(grad.unsqueeze(2), (*shape[:2], 1, shape[2]), [padding[0], padding[-1], 0, 0], mode).squeeze(2)


def _unslice(grad: Tensor, shape: Any, top: int, left: int, height: int, width: int) -> Tensor:
    # Our own padding is not symbolic.
    return F.pad(grad, (left, shape[3] - left - width, top, shape[2] - top - height))


def _save_places(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, *ctx.window = inputs
    ctx.size = x.shape[2:]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1])


def _unpool(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    grad_x = None if grad is None else ops._max_pool2d_backward(grad, *ctx.saved_tensors, *ctx.size, *ctx.window)
    return grad_x, None, None, None


linear_map(ops.pad1d.default, _unpad1d)
linear_map(ops.pad2d.default, _unpad2d)
linear_map(ops.slice2d.default, _unslice)
linear_map(ops.unfold2d.default, lambda grad, shape, *window: ops._fold2d(grad, *shape[2:], *window))
linear_map(ops._fold2d.default, lambda grad, shape, height, width, *window: ops.unfold2d(grad, *window))
gradient(ops.max_pool2d.default, _save_places, _unpool)
