import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ._shared import pull_back, wide


def vq_encode(x: Tensor, codebook: Tensor) -> tuple[Tensor, Tensor]:
    codes = wide(codebook)
    rows = wide(x.detach()).reshape(math.prod(x.shape[:-1]), x.shape[-1])
    distances = torch.cdist(rows, codes, compute_mode="donot_use_mm_for_euclid_dist")
    indices = distances.masked_fill(distances.isnan(), torch.inf).argmin(1).view(x.shape[:-1])
    # A copy of x, and so its gradient, with other values.
    quantised = wide(x).clone()
    quantised.detach().copy_(codes[indices])
    return quantised, indices


def fsq_quantize(x: Tensor, levels: Sequence[int], eps: float = 1e-3) -> tuple[Tensor, Tensor]:
    x = wide(x)
    spans, offsets = [(count - 1) * (1 - eps) / 2 for count in levels], [0.5 - count % 2 / 2 for count in levels]
    shifts = [math.tan(offset / span) for offset, span in zip(offsets, spans, strict=True)]
    span, offset, shift, half = x.new_tensor([spans, offsets, shifts, [count // 2 for count in levels]])
    bounded = span * torch.tanh(x + shift) - offset
    rounded = bounded.detach().round()
    places = torch.tensor([math.prod(levels[:d]) for d in range(len(levels))], device=x.device)
    return (rounded + (bounded - bounded.detach())) / half, ((rounded + half).nan_to_num(0).long() * places).sum(-1)


def _fsq_quantize_backward(grad: Tensor, x: Tensor, levels: Sequence[int], eps: float) -> Tensor:
    return pull_back(lambda x: fsq_quantize(x, levels, eps)[0], wide(x), wide(grad))
