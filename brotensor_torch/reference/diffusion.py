import torch
import torch.nn.functional as F
from torch import Tensor

from ._shared import wide
from .conv import _convolve, _expanded


def modulate(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return wide(x) * (1 + wide(scale).unsqueeze(-2)) + wide(shift).unsqueeze(-2)


def broadcast_mul(x: Tensor, gate: Tensor) -> Tensor:
    return wide(x) * wide(gate).unsqueeze(-2)


def _modulate_backward(grad: Tensor, x: Tensor, scale: Tensor, offset: float) -> tuple[Tensor, Tensor, Tensor]:
    return broadcast_mul(grad, wide(scale) + offset), (wide(grad) * wide(x)).sum(1), wide(grad).sum(1)


def timestep_embedding(
    timesteps: Tensor, dim: int, max_period: float = 10000.0, flip_sin_to_cos: bool = True, freq_shift: float = 0.0
) -> Tensor:
    dtype = torch.float32 if timesteps.is_mps else torch.float64
    places = torch.arange(dim // 2, dtype=dtype, device=timesteps.device)
    angles = timesteps.to(dtype)[..., None] * max_period ** (places / (freq_shift - dim // 2))
    waves = [angles.cos(), angles.sin()] if flip_sin_to_cos else [angles.sin(), angles.cos()]
    return F.pad(torch.cat(waves, -1), (0, dim % 2))


def resblock(
    x: Tensor,
    gamma1: Tensor,
    beta1: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    gamma2: Tensor,
    beta2: Tensor,
    w2: Tensor,
    b2: Tensor | None,
    time_shift: Tensor | None = None,
    w_skip: Tensor | None = None,
    b_skip: Tensor | None = None,
    num_groups: int = 32,
    eps: float = 1e-5,
    s1: Tensor | None = None,
    s2: Tensor | None = None,
    s_skip: Tensor | None = None,
) -> Tensor:
    def convolve(h: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor | None) -> Tensor:
        return _convolve(h, _expanded(weight, scales), bias, (1,), (weight.shape[3] // 2,), (1,), 1, ())

    h = convolve(F.silu(F.group_norm(wide(x), num_groups, wide(gamma1), wide(beta1), eps)), w1, b1, s1)
    h = h if time_shift is None else h + wide(time_shift)[..., None, None]
    h = convolve(F.silu(F.group_norm(h, num_groups, wide(gamma2), wide(beta2), eps)), w2, b2, s2)
    return h + (wide(x) if w_skip is None else convolve(x, w_skip, b_skip, s_skip))
