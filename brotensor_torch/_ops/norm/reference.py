import torch
from torch import Tensor

from ..reference import ACTIVATIONS, vjp, vjps, wide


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


Maybe = Tensor | None


def _affine(n: Tensor, weight: Maybe, bias: Maybe) -> Tensor:
    return n * (1 if weight is None else wide(weight)) + (0 if bias is None else wide(bias))


def _moments(sets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The mean of the last dimension, its variance, and what the mean's rounding left out."""
    mean = sets.mean(-1, keepdim=True)
    low = (sets - mean).mean(-1, keepdim=True).detach()
    return mean[..., 0], (sets - mean - low).square().mean(-1), low[..., 0]


def layer_norm(x: Tensor, weight: Maybe = None, bias: Maybe = None, eps: float = 1e-5) -> Tensor:
    mean, var, low = (t[..., None] for t in _moments(wide(x)))
    return _affine((wide(x) - mean - low) * (var + eps).rsqrt(), weight, bias)


def _layer_norm_backward(grad: Tensor, x: Tensor, weight: Maybe, eps: float, affine_grads: bool) -> tuple[Tensor, ...]:
    ones = x.new_ones(x.shape[-1])
    found = vjps(lambda *t: [layer_norm(*t, eps=eps)], (x, ones if weight is None else weight, ones), [grad])  # type: ignore[misc]
    return found if affine_grads else (found[0], x.new_empty(0), x.new_empty(0))


def _sets(x: Tensor, num_groups: int | None) -> Tensor:
    if num_groups is None:
        return wide(x).transpose(0, 1).flatten(1)
    return wide(x).unflatten(1, (num_groups, x.shape[1] // num_groups)).flatten(2)


def _normed(x: Tensor, mean: Tensor, var: Tensor, low: Maybe, weight: Maybe, bias: Maybe, eps: float) -> Tensor:
    """The statistics are `[C]`, or `[N, groups]`."""

    def spread(t: Tensor) -> Tensor:
        t = wide(t) if t.dim() == 1 else wide(t).repeat_interleave(x.shape[1] // t.shape[1], 1)
        return t[(..., *[None] * (x.dim() - 2))]

    n = (wide(x) - spread(mean) - (0 if low is None else spread(low))) * (spread(var) + eps).rsqrt()
    return _affine(n, *(None if t is None else spread(t) for t in (weight, bias)))


def _channel_norm_forward(
    x: Tensor, num_groups: int | None, weight: Maybe, bias: Maybe, eps: float, activation: str
) -> tuple[Tensor, ...]:
    statistics = _moments(_sets(x, num_groups))
    return ACTIVATIONS[activation](_normed(x, *statistics, weight, bias, eps)), *statistics


def group_norm(
    x: Tensor, num_groups: int, weight: Maybe = None, bias: Maybe = None, eps: float = 1e-5, activation: str = "none"
) -> Tensor:
    return _channel_norm_forward(x, num_groups, weight, bias, eps, activation)[0]


def batch_norm(x: Tensor, weight: Maybe = None, bias: Maybe = None, eps: float = 1e-5) -> tuple[Tensor, ...]:
    return _channel_norm_forward(x, None, weight, bias, eps, "none")[:3]


def batch_norm_inference(
    x: Tensor, mean: Tensor, var: Tensor, weight: Maybe = None, bias: Maybe = None, eps: float = 1e-5
) -> Tensor:
    return _normed(x, mean, var, None, weight, bias, eps)


def _channel_norm_backward(
    grad: Tensor,
    grad_mean: Maybe,
    grad_var: Maybe,
    mean: Tensor,
    var: Tensor,
    low: Maybe,
    x: Tensor,
    num_groups: int | None,
    weight: Maybe,
    bias: Maybe,
    eps: float,
    activation: str,
) -> tuple[Tensor, ...]:
    def forward(x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, var: Tensor, low: Maybe) -> tuple[Tensor, ...]:
        if low is not None:
            # The statistics keep the values that were given, and move with x as its own would.
            apart = _sets(x, num_groups) - mean[..., None] - low[..., None]
            first, second = apart.mean(-1), apart.square().mean(-1)
            mean, var = mean + (first - first.detach()), var + (second - second.detach())
        return ACTIVATIONS[activation](_normed(x, mean, var, low, weight, bias, eps)), mean, var

    affine = x.new_ones(x.shape[1]) if weight is None else weight, x.new_zeros(x.shape[1]) if bias is None else bias
    return vjps(forward, (x, *affine, mean, var, low), (grad, grad_mean, grad_var))[:3]


def l2_normalize_nchw(x: Tensor, eps: float = 1e-12) -> Tensor:
    return wide(x) / torch.linalg.vector_norm(wide(x), dim=1, keepdim=True).clamp(min=eps)


def _l2_normalize_backward(grad: Tensor, x: Tensor, eps: float) -> Tensor:
    return vjp(lambda x: l2_normalize_nchw(x, eps), wide(x), wide(grad))


def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor | None = None, eps: float = 1e-6, groups: int = 1, gate_first: bool = True
) -> Tensor:
    gated = wide(x) * torch.nn.functional.silu(wide(gate))
    parts = groups, x.shape[-1] // groups
    squares = (gated if gate_first else wide(x)).unflatten(-1, parts).square()
    y = (gated.unflatten(-1, parts) * (squares.mean(-1, keepdim=True) + eps).rsqrt()).flatten(-2)
    return y if weight is None else y * wide(weight)


def _gated_rms_norm_backward(
    grad: Tensor,
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None,
    eps: float,
    groups: int,
    gate_first: bool,
    weight_grad: bool,
) -> tuple[Tensor, ...]:
    gains = x.new_ones(x.shape[-1]) if weight is None else weight
    found = vjps(
        lambda x, gate, gains: [gated_rms_norm(x, gate, gains, eps, groups, gate_first)], (x, gate, gains), [grad]
    )
    return *found[:2], found[2] if weight_grad else found[2][:0]
