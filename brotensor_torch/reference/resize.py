from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ._shared import each, on_images, pull_backs, transposed_map, wide
from .windows import unfold2d as _unfold2d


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
    neighbours = _unfold2d(x, (3,), (1,), (1,), mode) if x.numel() else wide(x).unsqueeze(2).expand(-1, -1, 9, -1, -1)
    fine = torch.einsum("nkijhw,nckhw->nchiwj", shares, neighbours)
    return fine.flatten(4).flatten(2, 3)


def _convex_upsample_backward(grad: Tensor, x: Tensor, weights: Tensor, factor: int, mode: str) -> tuple[Tensor, ...]:
    return pull_backs(lambda *operands: [convex_upsample(operands[0], operands[1], factor, mode)], (x, weights), [grad])
