import torch.nn.functional as F
from torch import Tensor

from ._shared import Sizes, each, on_images, transposed_map, wide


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
