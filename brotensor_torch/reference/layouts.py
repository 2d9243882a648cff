import torch
import torch.nn.functional as F
from torch import Tensor

from ._shared import wide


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
