import torch
from torch import Tensor

from ._shared import wide


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, weight_offset: float = 0.0) -> Tensor:
    return _rms_norm_forward(x, None, weight, eps, weight_offset)[0]


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6, weight_offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    return _rms_norm_forward(x, residual, weight, eps, weight_offset)[:2]


def _rms_norm_forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    eps: float,
    weight_offset: float,
    as_pixel_norm: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    total = wide(x) if residual is None else wide(x) + wide(residual)
    rstd = torch.rsqrt(total.square().mean(-1) + eps)
    gain = 1 if weight is None else wide(weight) + weight_offset
    return total * rstd[..., None] * gain, x.new_empty(0) if residual is None else total, rstd


def _rms_norm_backward(
    grad: Tensor,
    grad_sum: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    rstd: Tensor,
    weight_offset: float,
    weight_grad: bool,
) -> tuple[Tensor, Tensor]:
    n = wide(x) * rstd[..., None]
    h = wide(grad) * (1 if weight is None else wide(weight) + weight_offset)
    grad_x = rstd[..., None] * (h - n * (h * n).mean(-1, keepdim=True)) + (0 if grad_sum is None else wide(grad_sum))
    return grad_x, (wide(grad) * n).sum_to_size(x.shape[-1]) if weight_grad else x.new_empty(0)


def l2_norm(x: Tensor, eps: float = 1e-6) -> Tensor:
    return _l2_norm_forward(x, eps)[0]


def _l2_norm_forward(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    rstd = torch.rsqrt(wide(x).square().sum(-1) + eps)
    return wide(x) * rstd[..., None], rstd


def _l2_norm_backward(grad: Tensor, x: Tensor, rstd: Tensor) -> Tensor:
    n = wide(x) * rstd[..., None]
    return rstd[..., None] * (wide(grad) - n * (wide(grad) * n).sum(-1, keepdim=True))


def pixel_norm(x: Tensor, eps: float = 1e-8) -> Tensor:
    return rms_norm(x, None, eps)
