import torch
import torch.nn.functional as F
from torch import Tensor

from ._shared import pull_backs, wide


def snake(x: Tensor, alpha: Tensor, beta: Tensor | None = None) -> Tensor:
    x, alpha, beta = wide(x), wide(alpha)[:, None], wide(alpha if beta is None else beta)[:, None]
    return x + torch.sin(alpha * x).square() / (beta + 1e-9)


def filtered_snake(x: Tensor, alpha: Tensor, beta: Tensor | None, up_filter: Tensor, down_filter: Tensor) -> Tensor:
    if x.numel() == 0:
        return snake(x, alpha, beta)
    up, down = wide(up_filter).reshape(1, 1, -1), wide(down_filter).reshape(1, 1, -1)
    (batch, channels, length), up_taps, down_taps = x.shape, up.shape[-1], down.shape[-1]
    padded = F.pad(wide(x).reshape(-1, 1, length), (up_taps, up_taps), "replicate")
    doubled = F.conv_transpose1d(padded, 2 * up, stride=2).narrow(-1, 2 * up_taps + (up_taps - 2) // 2, 2 * length)
    activated = snake(doubled.reshape(batch, channels, -1), alpha, beta).reshape(-1, 1, 2 * length)
    padded = F.pad(activated, ((down_taps - 1) // 2, down_taps // 2), "replicate")
    return F.conv1d(padded, down, stride=2).reshape(x.shape)


def _snake_backward(grad: Tensor, x: Tensor, alpha: Tensor, beta: Tensor | None) -> tuple[Tensor, ...]:
    return pull_backs(lambda *inputs: [snake(*inputs)], (x, alpha, beta), [grad])


def _filtered_snake_backward(
    grad: Tensor, x: Tensor, alpha: Tensor, beta: Tensor | None, up_filter: Tensor, down_filter: Tensor
) -> tuple[Tensor, ...]:
    def function(x: Tensor, alpha: Tensor, beta: Tensor | None) -> list[Tensor]:
        return [filtered_snake(x, alpha, beta, up_filter.clone(), down_filter.clone())]

    return pull_backs(function, (x, alpha, beta), [grad])
