import torch
import torch.nn.functional as F
from torch import Tensor

from ._shared import wide


def modulated_conv2d(
    x: Tensor, weight: Tensor, styles: Tensor, demodulate: bool = True, padding: int = 0, eps: float = 1e-8
) -> Tensor:
    filters = wide(weight) * wide(styles)[:, None, :, None, None]
    if demodulate:
        filters = filters * (filters.square().sum((2, 3, 4), keepdim=True) + eps).rsqrt()
    windows = F.pad(wide(x), [padding] * 4).unfold(2, weight.shape[2], 1).unfold(3, weight.shape[3], 1)
    return torch.einsum("nchwij,nocij->nohw", windows, filters)
