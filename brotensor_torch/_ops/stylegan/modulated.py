"""Modulated convolution.

Filters that differ by sample become one convolution between two scalings of the channels.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ..._runtime.autograd import Grads, Saved
from ..._runtime.check import Check
from ..._runtime.family import Family
from ..._runtime.library import ops
from ..._runtime.records import Backward, lower
from ..gradients import product, wide_dtype

__all__ = ["modulated_conv2d"]

family = Family(__name__)


def modulated_conv2d(
    x: Tensor, weight: Tensor, styles: Tensor, demodulate: bool = True, padding: int = 0, eps: float = 1e-8
) -> Tensor:
    """StyleGAN2's convolution of sample n with `w = weight * styles[n, input channel]`. Twice differentiable.

    When it demodulates, its backward reads the result, so add noise to that out of place.

    Args:
        x: `[N, C, H, W]`.
        weight: `[out, C, kH, kW]`.
        styles: `[N, C]`.
        demodulate: whether each output's filter is then multiplied by `rsqrt(sum(w ** 2) + eps)`.
        padding: how many zeros go on each side. `kH // 2` keeps the size.
    """
    return ops.modulated_conv2d.default(x, weight, styles, demodulate, padding, eps)


def _spread(t: Tensor) -> Tensor:
    return t[..., None, None]


def _largest(t: Tensor) -> Tensor:
    peak = t.detach().flatten(1).abs().amax(1, keepdim=True)
    return torch.where(peak > 0, peak, 1)


class _Factors:
    """The result is `conv2d(x * before, filters) * after`."""

    def __init__(self, x: Tensor, weight: Tensor, styles: Tensor, demodulate: bool, eps: float) -> None:
        self.before = self.styles = styles.to(wide_dtype(x))
        self.filters = weight.to(x.dtype)
        self.after: Tensor | None = None
        self.style_size = self.filter_size = self.styles.new_ones(())
        if demodulate:
            self.weight = weight.to(wide_dtype(x))
            self.energy = self.weight.square().sum((2, 3))
            self.after = self.inverse_norm = ops.add.Scalar(ops.linear(self.styles.square(), self.energy), eps).rsqrt()
        if demodulate and x.dtype == torch.float16 and weight.numel() > 0:
            # The norm cancels any size of the operands, which must not overflow before it does.
            self.style_size, self.filter_size = _largest(self.styles), _largest(self.energy.sum(1, keepdim=True)).sqrt()
            self.before, self.filters = (
                self.styles / self.style_size,
                (self.weight / _spread(self.filter_size)).to(x.dtype),
            )
            self.after = self.inverse_norm * self.style_size * self.filter_size.t()


def _plane_dots(a: Tensor, b: Tensor) -> Tensor:
    return product(a, b, wide_dtype(a)).sum((2, 3))


def _saves(call: Saved) -> tuple[str, ...]:
    return ("x", "weight", "styles", "result") if call.demodulate else ("x", "weight", "styles")


def _backward(saved: Saved, grad: Tensor) -> Grads:
    x, f = saved.x, _Factors(saved.x, saved.weight, saved.styles, saved.demodulate, saved.eps)
    grad_conv = grad if f.after is None else product(grad, _spread(f.after), grad.dtype)
    scaled = product(x, _spread(f.before), x.dtype) if saved.needs("weight") else x
    geometry: Any = [1], [saved.padding], [1], 1, []
    grad_scaled, grad_filters = ops._conv_backward(
        grad_conv, scaled, f.filters, None, *geometry, saved.needs("x", "styles"), saved.needs("weight")
    )

    found: dict[str, Any] = {}
    if saved.needs("x"):
        found["x"] = product(grad_scaled, _spread(f.before), x.dtype)
    if saved.needs("weight"):
        found["weight"] = grad_filters / _spread(f.filter_size) if f.filter_size.dim() else grad_filters
    if saved.needs("styles"):
        found["styles"] = _plane_dots(grad_scaled, x) / f.style_size
    if saved.demodulate and saved.needs("weight", "styles"):
        # Twice the gradient of each filter's squared norm, from the saved result: no product is repeated.
        shrink = -_plane_dots(grad, saved.result) * f.inverse_norm.square()
        if saved.needs("weight"):
            by_pair = ops.linear(shrink.t(), f.styles.square().t())
            found["weight"] = torch.addcmul(found["weight"], f.weight, _spread(by_pair))
        if saved.needs("styles"):
            found["styles"] = torch.addcmul(found["styles"], f.styles, ops.linear(shrink, f.energy.t()))
    return found


@family.compose(
    "modulated_conv2d(Tensor x, Tensor weight, Tensor styles, bool demodulate=True, int padding=0, float eps=1e-08) "
    "-> Tensor",
    gradient=Backward(("x", "weight", "styles"), _backward, saves=_saves, twice=True),
    autocast=lower("x", "weight"),
)
def _modulated(x: Tensor, weight: Tensor, styles: Tensor, demodulate: bool, padding: int, eps: float) -> Tensor:
    check = Check("modulated_conv2d", "x", x)
    check.given(weight=weight, styles=styles)
    check.rank("x", x, 4, "[N, C, H, W]")
    check.that(x.shape[2] * x.shape[3] > 0, "x", "must have a pixel, got shape ", x.shape)
    check.rank("weight", weight, 4, "[out, C, kH, kW]")
    check.floating("weight", weight, (weight.shape[0], x.shape[1], *weight.shape[2:]))
    check.floating("styles", styles, x.shape[:2])
    check.that(0 <= padding <= 2**30, "padding", "must be from 0 to 2^30, got ", padding)
    check.that(0 <= eps < math.inf, "eps", "must be finite and at least 0, got ", eps)
    for size, taps in zip(x.shape[2:], weight.shape[2:], strict=True):
        fits = (taps > 0) & (taps <= size + 2 * padding)
        check.that(fits, "weight", "must fit in the padded size of ", size + 2 * padding, ", got shape ", weight.shape)

    factors = _Factors(x, weight, styles, demodulate, eps)
    if all(isinstance(size, int) for size in (*x.shape, *weight.shape)) and len(x) == 1 and x.numel() > weight.numel():
        # One large image has its filters scaled instead. Nothing differs that a fake kernel would have to know.
        filters = factors.filters * _spread(factors.before * (1 if factors.after is None else factors.after.t()))
        return ops.conv2d(x, filters.to(x.dtype), None, 1, padding)
    y = ops.conv2d(product(x, _spread(factors.before), x.dtype), factors.filters, None, 1, padding)
    if factors.after is not None:
        ops.mul_.Tensor(y, _spread(factors.after))
    return y
