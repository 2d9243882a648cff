from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..reference import Sizes, each, on_images, transposed_map, vjps, wide


def window_partition(x: Tensor, window: int) -> Tensor:
    n, c, h, w = x.shape
    return x.reshape(n, c, h // window, window, w // window, window).permute(0, 2, 4, 1, 3, 5).flatten(0, 2)


def window_reverse(windows: Tensor, window: int, height: int, width: int) -> Tensor:
    rows, columns = height // window, width // window
    grid = windows.unflatten(0, (len(windows) // (rows * columns), rows, columns))
    return grid.permute(0, 3, 1, 4, 2, 5).flatten(4).flatten(2, 3)


def spatial_merge(x: Tensor, channel_major: bool = False) -> Tensor:
    blocks = torch.stack([x[:, :, row::2, column::2] for row in (0, 1) for column in (0, 1)], 2 if channel_major else 1)
    return blocks.flatten(1, 2)


def _spatial_split(x: Tensor, channel_major: bool) -> Tensor:
    return F.pixel_shuffle(x if channel_major else x.unflatten(1, (4, -1)).transpose(1, 2).flatten(1, 2), 2)


def nchw_to_sequence(x: Tensor) -> Tensor:
    return x.flatten(2).mT


def sequence_to_nchw(x: Tensor, height: int, width: int) -> Tensor:
    return x.mT.unflatten(2, (height, width))


def image_normalize(x: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    return (wide(x) - wide(mean)[:, None, None]) / wide(std)[:, None, None]


def image_u8_to_nchw(
    images: Tensor, mean: Tensor | None = None, std: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    x = wide(images.to(dtype or torch.float32)) / 255
    x = x if mean is None else x - mean
    return (x if std is None else x / std).permute(0, 3, 1, 2)


def _pad(x: Tensor, padding: Sizes, mode: str) -> Tensor:
    return on_images(lambda t: F.pad(t, list(padding), "constant" if mode == "zeros" else mode), wide(x))


def pad1d(x: Tensor, padding: Sizes, mode: str = "zeros") -> Tensor:
    return _pad(x, each(padding, 2), mode)


def pad2d(x: Tensor, padding: Sizes, mode: str = "zeros") -> Tensor:
    return _pad(x, each(padding, 4), mode)


def slice2d(x: Tensor, top: int, left: int, height: int, width: int) -> Tensor:
    return x[:, :, top : top + height, left : left + width]


def unfold2d(x: Tensor, kernel_size: Sizes, stride: Sizes = (1,), padding: Sizes = (0,), mode: str = "zeros") -> Tensor:
    windows = pad2d(x, padding, mode)
    for dim, taps, step in zip((2, 3), each(kernel_size, 2), each(stride, 2), strict=True):
        windows = windows.unfold(dim, taps, step)
    return windows.flatten(4).movedim(4, 2)


def _fold2d(
    windows: Tensor, height: int, width: int, kernel_size: Sizes, stride: Sizes, padding: Sizes, mode: str
) -> Tensor:
    shape = (*windows.shape[:2], height, width)
    return transposed_map(lambda x: unfold2d(x, kernel_size, stride, padding, mode), shape, windows)


def max_pool2d(x: Tensor, kernel_size: Sizes, stride: Sizes = (), padding: Sizes = (0,)) -> tuple[Tensor, Tensor]:
    sliding = each(kernel_size, 2), each(stride or kernel_size, 2), each(padding, 2)
    return on_images(lambda t: F.max_pool2d(t, *sliding, return_indices=True), wide(x))


def _max_pool2d_backward(
    grad: Tensor, indices: Tensor, height: int, width: int, kernel_size: Sizes, stride: Sizes, padding: Sizes
) -> Tensor:
    sums = wide(grad).new_zeros(*grad.shape[:2], height * width)
    return sums.scatter_add(2, indices.flatten(2), wide(grad).flatten(2)).unflatten(2, (height, width))


def _nearest(x: Tensor, dim: int, size: int, mode: str) -> Tensor:
    """torch picks in float32, and its kernels break ties differently. This is the way of its GPU kernels."""
    length, centre = x.shape[dim], mode == "nearest-exact"
    places = torch.arange(size, device=x.device)
    if max(length, size) < 2**22:
        places = ((places.float() + centre / 2) * (torch.tensor(length, dtype=torch.float32) / size)).long()
    else:
        places = (2 * places + centre) * length // (2 * size)
    return x.index_select(dim, places.clamp(max=length - 1))


def interp2d(x: Tensor, size: Sequence[int], mode: str = "bilinear", align_corners: bool = False) -> Tensor:
    height, width = each(size, 2)
    if mode.startswith("nearest"):
        return _nearest(_nearest(wide(x), 2, height, mode), 3, width, mode)
    return on_images(
        lambda t: F.interpolate(t, (height, width), mode=mode, align_corners=align_corners or None), wide(x)
    )


def resample1d(x: Tensor, length: int, mode: str = "linear") -> Tensor:
    return interp2d(x.unsqueeze(2), (1, length), "bilinear" if mode == "linear" else mode).squeeze(2)


def upsample_nearest_2x(x: Tensor) -> Tensor:
    return interp2d(x, (2 * x.shape[2], 2 * x.shape[3]), "nearest")


def upsample_bilinear_2x(x: Tensor) -> Tensor:
    return interp2d(x, (2 * x.shape[2], 2 * x.shape[3]))


def downsample_avg_2x(x: Tensor) -> Tensor:
    return on_images(lambda t: F.avg_pool2d(t, 2), wide(x))


def adaptive_avg_pool2d(x: Tensor, size: Sequence[int]) -> Tensor:
    height, width = each(size, 2)
    if height * width == 0:  # torch cannot differentiate this
        return wide(x).new_zeros(*x.shape[:2], height, width)
    return on_images(lambda t: F.adaptive_avg_pool2d(t, (height, width)), wide(x))


def _resize(x: Tensor, size: Sequence[int], mode: str, align_corners: bool, transposed: bool) -> Tensor:
    def forward(t: Tensor, to: Sequence[int]) -> Tensor:
        return downsample_avg_2x(t) if mode == "halves" else interp2d(t, to, mode, align_corners)

    if transposed and x.numel() == 0:
        return wide(x).new_zeros(*x.shape[:2], *each(size, 2)) + x.sum()
    if transposed:
        return transposed_map(lambda t: forward(t, x.shape[2:]), (*x.shape[:2], *each(size, 2)), x)
    return forward(x, size)


def convex_upsample(x: Tensor, weights: Tensor, factor: int, mode: str = "zeros") -> Tensor:
    shares = wide(weights).unflatten(1, (9, factor, factor)).softmax(1)
    neighbours = unfold2d(x, (3,), (1,), (1,), mode) if x.numel() else wide(x).unsqueeze(2).expand(-1, -1, 9, -1, -1)
    fine = torch.einsum("nkijhw,nckhw->nchiwj", shares, neighbours)
    return fine.flatten(4).flatten(2, 3)


def _convex_upsample_backward(grad: Tensor, x: Tensor, weights: Tensor, factor: int, mode: str) -> tuple[Tensor, ...]:
    return vjps(lambda *operands: [convex_upsample(operands[0], operands[1], factor, mode)], (x, weights), [grad])
