import torch
import torch.nn.functional as F
from torch import Tensor

from ..conv.reference import _convolve, _expanded
from ..norm.reference import group_norm
from ..reference import wide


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

    h = convolve(F.silu(group_norm(x, num_groups, gamma1, beta1, eps)), w1, b1, s1)
    h = h if time_shift is None else h + wide(time_shift)[..., None, None]
    h = convolve(F.silu(group_norm(h, num_groups, gamma2, beta2, eps)), w2, b2, s2)
    return h + (wide(x) if w_skip is None else convolve(x, w_skip, b_skip, s_skip))


def _beside(x: Tensor, value: Tensor) -> Tensor:
    value = value.to(wide(x).dtype)
    return value.reshape(-1, *[1] * (x.dim() - 1)) if value.dim() else value


def ddim_step(
    x: Tensor,
    eps: Tensor,
    alpha_bar: Tensor,
    alpha_bar_prev: Tensor,
    sigma: Tensor | None = None,
    noise: Tensor | None = None,
) -> Tensor:
    now, prev, spread = _beside(x, alpha_bar), _beside(x, alpha_bar_prev), 0 if sigma is None else _beside(x, sigma)
    x0 = (wide(x) - (1 - now).sqrt() * wide(eps)) / now.sqrt()
    mean = prev.sqrt() * x0 + (1 - prev - spread**2).clamp(min=0).sqrt() * wide(eps)
    return mean if noise is None else mean + spread * wide(noise)


def euler_step(x: Tensor, eps: Tensor, sigma: Tensor, sigma_next: Tensor) -> Tensor:
    return wide(x) + (_beside(x, sigma_next) - _beside(x, sigma)) * wide(eps)


def dpmpp_2m_step(
    x: Tensor, eps: Tensor, x0_prev: Tensor, sigma: Tensor, coefficients: Tensor
) -> tuple[Tensor, Tensor]:
    c = [_beside(x, column) for column in coefficients.unbind(-1)]
    x0 = wide(x) - _beside(x, sigma) * wide(eps)
    return c[0] * wide(x) + c[1] * x0 + c[2] * torch.where(c[2] == 0, 0, wide(x0_prev)), x0
