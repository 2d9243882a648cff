"""Image layouts.

These go between images, windows and sequences, and from pixels to a model's input.
"""

from typing import Any

import torch
from torch import Tensor

from ..._runtime.library import fusible, gradient, ops
from ..gradients import channel_sums, linear_map, wide_dtype

__all__ = [
    "image_normalize",
    "image_u8_to_nchw",
    "nchw_to_sequence",
    "sequence_to_nchw",
    "spatial_merge",
    "window_partition",
    "window_reverse",
]


def window_partition(x: Tensor, window: int) -> Tensor:
    """Cuts `[N, C, H, W]` into `[N * (H / window) * (W / window), C, window, window]`, row by row."""
    return ops.window_partition.default(x, window)


def window_reverse(windows: Tensor, window: int, height: int, width: int) -> Tensor:
    """Puts the windows of `window_partition` back into images of this size."""
    return ops.window_reverse.default(windows, window, height, width)


def spatial_merge(x: Tensor, channel_major: bool = False) -> Tensor:
    """Moves each 2×2 block of `[N, C, H, W]` into the channels of `[N, 4 * C, H / 2, W / 2]`.

    Pixel b of a block, counted row by row, goes to channel `b * C + c`, or with `channel_major` to `4 * c + b`, as in
    `F.pixel_unshuffle`.
    """
    return ops.spatial_merge.default(x, channel_major)


def nchw_to_sequence(x: Tensor) -> Tensor:
    """`[N, C, H, W]` as a new, contiguous `[N, H * W, C]`."""
    return ops.nchw_to_sequence.default(x)


def sequence_to_nchw(x: Tensor, height: int, width: int) -> Tensor:
    """`[N, height * width, C]` as a new, contiguous `[N, C, height, width]`."""
    return ops.sequence_to_nchw.default(x, height, width)


def image_normalize(x: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """`(x - mean) / std` on `[N, C, H, W]`, with a mean and a deviation for each channel."""
    return ops.image_normalize.default(x, mean, std)


def image_u8_to_nchw(
    images: Tensor, mean: Tensor | None = None, std: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """Turns uint8 `[N, H, W, C]` into a contiguous `[N, C, H, W]` of `(images / 255 - mean) / std`.

    `mean` and `std` are `[C]`, and the result is float32 unless `dtype` says otherwise.
    """
    return ops.image_u8_to_nchw.default(images, mean, std, dtype)


def _save_operands(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, mean, std = inputs[:3]
    ctx.save_for_backward(x if std is not None and std.requires_grad else None, mean, std)


def _statistics_backward(
    ctx: Any, grad: Tensor, x: Tensor | None, mean: Tensor | None, std: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    wide, grad_mean, grad_std = wide_dtype(grad), None, None
    if mean is not None and ctx.needs_input_grad[1]:
        grad_mean = -channel_sums(grad) / (1 if std is None else std)
    if x is not None and std is not None:
        centred = x.to(wide) - (0 if mean is None else mean[:, None, None])
        grad_std = -channel_sums(grad * centred) / std.to(wide).square()
    return grad_mean, grad_std


def _normalize_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, mean, std = ctx.saved_tensors
    grad_x = ops._monomial(grad, None, std[:, None, None], 1, 1, grad.dtype) if ctx.needs_input_grad[0] else None
    return grad_x, *_statistics_backward(ctx, grad, x, mean, std)


def _bytes_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    images, mean, std = ctx.saved_tensors
    x = None if images is None else ops.image_u8_to_nchw(images, None, None, wide_dtype(grad))
    return None, *_statistics_backward(ctx, grad, x, mean, std), None


def _windows_back(grad: Tensor, shape: torch.Size, window: int) -> Tensor:
    """Images of no pixels have no windows, from which `window_reverse` could not tell how many there were."""
    return ops.window_reverse(grad, window, *shape[2:]) if shape[2] and shape[3] else grad.reshape(shape)


linear_map(ops.window_partition.default, _windows_back)
linear_map(ops.window_reverse.default, lambda grad, shape, window, *size: ops.window_partition(grad, window))
linear_map(ops.spatial_merge.default, lambda grad, shape, order: ops._spatial_split(grad, order))
linear_map(ops._spatial_split.default, lambda grad, shape, order: ops.spatial_merge(grad, order))
linear_map(ops.nchw_to_sequence.default, lambda grad, shape: ops.sequence_to_nchw(grad, *shape[2:]))
linear_map(ops.sequence_to_nchw.default, lambda grad, shape, *size: grad.flatten(2).mT)
gradient(ops.image_normalize.default, _save_operands, _normalize_backward)
gradient(ops.image_u8_to_nchw.default, _save_operands, _bytes_backward)

fusible("image_normalize")
