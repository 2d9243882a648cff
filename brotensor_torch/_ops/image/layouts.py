"""Image layouts.

These go between images, windows and sequences, and from pixels to a model's input.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..._runtime.autograd import Grads, Saved
from ..._runtime.family import Family
from ..._runtime.library import ops
from ..._runtime.records import FLOATS, OURS, Backward
from ..gradients import channel_sums, linear_in, wide_dtype

__all__ = [
    "image_normalize",
    "image_u8_to_nchw",
    "nchw_to_sequence",
    "sequence_to_nchw",
    "spatial_merge",
    "window_partition",
    "window_reverse",
]

family = Family(__name__)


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


def _statistics_backward(saved: Saved, grad: Tensor, x: Tensor | None) -> Grads:
    """Of `(x - mean) / std`. Only the gradient of std reads x."""
    mean, std, wide = saved.mean, saved.std, wide_dtype(grad)
    found: Grads = {}
    if saved.needs("mean"):
        found["mean"] = -channel_sums(grad) / (1 if std is None else std)
    if x is not None:
        centred = x.to(wide) - (0 if mean is None else mean[:, None, None])
        found["std"] = -channel_sums(grad * centred) / std.to(wide).square()
    return found


def _saves(image: str) -> Callable[[Saved], tuple[str, ...]]:
    return lambda call: (image, "mean", "std") if call.needs("std") else ("mean", "std")


def _normalize_backward(saved: Saved, grad: Tensor) -> Grads:
    grad_x = ops._monomial(grad, None, saved.std[:, None, None], 1, 1, grad.dtype) if saved.needs("x") else None
    return {"x": grad_x} | _statistics_backward(saved, grad, saved.x if saved.needs("std") else None)


def _bytes_backward(saved: Saved, grad: Tensor) -> Grads:
    x = ops.image_u8_to_nchw(saved.images, None, None, wide_dtype(grad)) if saved.needs("std") else None
    return _statistics_backward(saved, grad, x)


def _partition_backward(saved: Saved, grad: Tensor) -> Tensor:
    """Images of no pixels have no windows, from which `window_reverse` could not tell how many there were."""
    _, _, height, width = shape = saved.shape_of("x")
    return ops.window_reverse(grad, saved.window, height, width) if height and width else grad.reshape(shape)


def _declare_permutation(name: str, inverse: Callable[[Saved, Tensor], Tensor], argument: str = "x") -> None:
    family.declare(name, cpu=OURS, gpu=OURS, gradient=linear_in(argument, inverse))


_declare_permutation("window_partition", _partition_backward)
_declare_permutation("window_reverse", lambda saved, grad: ops.window_partition(grad, saved.window), "windows")
_declare_permutation("spatial_merge", lambda saved, grad: ops._spatial_split(grad, saved.channel_major))
_declare_permutation("_spatial_split", lambda saved, grad: ops.spatial_merge(grad, saved.channel_major))
_declare_permutation("nchw_to_sequence", lambda saved, grad: ops.sequence_to_nchw(grad, *saved.shape_of("x")[2:]))
_declare_permutation("sequence_to_nchw", lambda saved, grad: grad.flatten(2).mT)
family.declare(
    "image_normalize",
    cpu=OURS,
    gpu=OURS,
    gradient=Backward(("x", "mean", "std"), _normalize_backward, saves=_saves("x"), twice=True),
    fusible=True,
)
family.declare(
    "image_u8_to_nchw",
    cpu=OURS,
    gpu=OURS,
    gradient=Backward(("mean", "std"), _bytes_backward, saves=_saves("images"), twice=True),
    dtypes=(*FLOATS, torch.uint8),
)
