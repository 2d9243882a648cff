import torch
from torch import Tensor

from ._shared import wide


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
