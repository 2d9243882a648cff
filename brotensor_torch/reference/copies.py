from collections.abc import Sequence

import torch
from torch import Tensor


def concat_rows(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts, 0)


def concat_batched_rows(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts, -1)


def concat_nchw_channels(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts, 1)


def split_rows(x: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    return [part.clone() for part in x.split_with_sizes(sizes)]


def copy_d2d(src: Tensor, src_offset: int, dst: Tensor, dst_offset: int, count: int) -> None:
    copy_d2d_strided(src, src_offset, 0, dst, dst_offset, 0, count, 1)


def copy_d2d_strided(
    src: Tensor, src_offset: int, src_pitch: int, dst: Tensor, dst_offset: int, dst_pitch: int, width: int, height: int
) -> None:
    row, column = torch.arange(height, device=dst.device)[:, None], torch.arange(width, device=dst.device)
    values = src.flatten()[src_offset + row * src_pitch + column].to(dst.dtype)
    dst.copy_(dst.flatten().index_put((dst_offset + row * dst_pitch + column,), values).view(dst.shape))
