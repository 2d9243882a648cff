from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..reference import Sizes, bounded, each, transposed_map, wide

Curve = Callable[[Tensor], Tensor]


def upfirdn2d(
    x: Tensor,
    f: Tensor | None,
    up: Sizes = (1,),
    down: Sizes = (1,),
    padding: Sizes = (0,),
    flip_filter: bool = False,
    gain: float = 1.0,
) -> Tensor:
    (up_x, up_y), (down_x, down_y), sides = each(up, 2), each(down, 2), each(padding, 4)
    planes = F.pad(wide(x)[:, :, :, None, :, None], (0, up_x - 1, 0, 0, 0, up_y - 1)).flatten(4).flatten(2, 3)
    planes = F.pad(F.pad(planes, [max(side, 0) for side in sides]), [min(side, 0) for side in sides])
    if f is not None:
        taps = f.to(planes.dtype, copy=True)
        taps = taps if flip_filter else taps.flip(tuple(range(f.dim())))
        for kernel in (taps,) if f.dim() == 2 else (taps[None], taps[:, None]):
            planes = F.conv2d(planes.flatten(0, 1)[:, None], kernel[None, None])[:, 0].unflatten(0, x.shape[:2])
    return planes[:, :, ::down_y, ::down_x] * gain


def _upfirdn2d_transposed(
    x: Tensor,
    height: int,
    width: int,
    f: Tensor,
    up: Sizes,
    down: Sizes,
    padding: Sizes,
    flip_filter: bool,
    gain: float,
) -> Tensor:
    return transposed_map(
        lambda t: upfirdn2d(t, f, up, down, padding, flip_filter, gain), (*x.shape[:2], height, width), x
    )


def _curves(act: str, alpha: float | None) -> tuple[Curve, Curve, Curve]:
    """An activation and its first two derivatives, without autograd."""

    def spread(x: Tensor) -> Tensor:
        return x.sigmoid() * (-x).sigmoid()

    def step(x: Tensor, below: Tensor | float, above: float) -> Tensor:
        return torch.where(x > 0, torch.full_like(x, above), below)

    leak = {"linear": 1.0, "relu": 0.0}.get(act, 0.2 if alpha is None else alpha)
    above, below = (1.0507009873554805, 1.7580993408473768) if act == "selu" else (1.0, 1.0)
    if act in ("linear", "relu", "lrelu"):
        return (
            F.relu if act == "relu" else lambda x: F.leaky_relu(x, leak),
            lambda x: step(x, leak, 1),
            torch.zeros_like,
        )
    if act in ("elu", "selu"):
        return getattr(F, act), lambda x: step(x, below * x.exp(), above), lambda x: step(x, below * x.exp(), 0)
    if act == "tanh":
        return torch.tanh, lambda x: 4 * spread(2 * x), lambda x: -8 * spread(2 * x) * x.tanh()
    if act == "sigmoid":
        return torch.sigmoid, spread, lambda x: -spread(x) * (x / 2).tanh()
    if act == "softplus":
        return lambda x: F.softplus(x, threshold=40), torch.sigmoid, spread
    return F.silu, lambda x: x.sigmoid() + x * spread(x), lambda x: spread(x) * (2 - x * (x / 2).tanh())


def _biased(x: Tensor, bias: Tensor | None, dim: int) -> Tensor:
    return wide(x) if bias is None else wide(x) + wide(bias).reshape(-1, *[1] * (x.dim() - 1 - dim % x.dim()))


def _gain(act: str, gain: float | None) -> float:
    return (2**0.5 if act in ("relu", "lrelu", "swish") else 1.0) if gain is None else gain


def bias_act(
    x: Tensor,
    bias: Tensor | None = None,
    dim: int = 1,
    act: str = "linear",
    alpha: float | None = None,
    gain: float | None = None,
    clamp: float | None = None,
) -> Tensor:
    y = _curves(act, alpha)[0](_biased(x, bias, dim)) * _gain(act, gain)
    return y if clamp is None else bounded(y, -clamp, clamp)


def _bias_act_backward(
    grad: Tensor,
    x: Tensor,
    bias: Tensor | None,
    dim: int,
    act: str,
    alpha: float | None,
    gain: float | None,
    clamp: float | None,
    order: int,
) -> tuple[Tensor, Tensor]:
    grad_x = wide(grad) * _curves(act, alpha)[order](_biased(x, bias, dim)) * _gain(act, gain)
    if clamp is not None:
        grad_x = torch.where(bias_act(x, bias, dim, act, alpha, gain).abs() <= clamp, grad_x, 0)
    if bias is None:
        return grad_x, grad_x.new_zeros(0)
    return grad_x, grad_x.movedim(dim, 0)[..., None].flatten(1).sum(1)


def filtered_lrelu(
    x: Tensor,
    fu: Tensor | None = None,
    fd: Tensor | None = None,
    bias: Tensor | None = None,
    up: int = 1,
    down: int = 1,
    padding: Sizes = (0,),
    gain: float = 2**0.5,
    slope: float = 0.2,
    clamp: float | None = None,
    flip_filter: bool = False,
) -> Tensor:
    fine = upfirdn2d(_biased(x, bias, 1), fu, (up,), (1,), padding, flip_filter, up**2)
    return upfirdn2d(bias_act(fine, None, 1, "lrelu", slope, gain, clamp), fd, (1,), (down,), (0,), flip_filter)


def _filtered_lrelu_derivative(
    v: Tensor,
    transposed: bool,
    x: Tensor,
    fu: Tensor | None,
    fd: Tensor | None,
    bias: Tensor | None,
    up: int,
    down: int,
    padding: Sizes,
    gain: float,
    slope: float,
    clamp: float | None,
    flip_filter: bool,
) -> Tensor:
    def derivative(t: Tensor) -> Tensor:
        fine, at = (
            upfirdn2d(u, fu, (up,), (1,), padding, flip_filter, up**2) for u in (t, _biased(x.detach(), bias, 1))
        )
        fine = _bias_act_backward(fine, at, None, 1, "lrelu", slope, gain, clamp, 1)[0]
        return upfirdn2d(fine, fd, (1,), (down,), (0,), flip_filter)

    return transposed_map(derivative, x.shape, v) if transposed else derivative(v)


def modulated_conv2d(
    x: Tensor, weight: Tensor, styles: Tensor, demodulate: bool = True, padding: int = 0, eps: float = 1e-8
) -> Tensor:
    filters = wide(weight) * wide(styles)[:, None, :, None, None]
    if demodulate:
        filters = filters * (filters.square().sum((2, 3, 4), keepdim=True) + eps).rsqrt()
    windows = F.pad(wide(x), [padding] * 4).unfold(2, weight.shape[2], 1).unfold(3, weight.shape[3], 1)
    return torch.einsum("nchwij,nocij->nohw", windows, filters)
