"""Deformable convolution."""

from typing import Any

from torch import Tensor

from ..._runtime.library import autocast, gradient, ops
from ..arguments import Sizes
from ..gradients import channel_sums

__all__ = ["deform_conv2d"]


def deform_conv2d(
    x: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    mask: Tensor | None = None,
) -> Tensor:
    """`torchvision.ops.deform_conv2d`: a convolution whose taps are moved, and read by bilinear interpolation.

    Outside the image a sample is 0. An offset that is NaN makes its own output pixel NaN, and no other.

    Args:
        x: `[N, C, H, W]`.
        offset: `[N, 2 * G * kH * kW, rows, columns]`, a (y, x) pair for each tap of each of G equal groups of channels.
        weight: `[out, C / groups, kH, kW]`.
        mask: `[N, G * kH * kW, rows, columns]`, which multiplies the samples.

    Returns:
        `[N, out, rows, columns]`, of the size that `conv2d` would give.
    """
    return ops.deform_conv2d.default(x, offset, weight, bias, stride, padding, dilation, mask)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, offset, weight, _, *ctx.geometry, mask = inputs
    ctx.save_for_backward(x, offset, weight, mask)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    *operands, mask = ctx.saved_tensors
    wanted = ctx.needs_input_grad
    *grads, grad_mask = ops._deform_conv2d_backward(grad, *operands, *ctx.geometry, mask, wanted[0], wanted[2])
    grads += [channel_sums(grad) if any(wanted[3:4]) else None, None, None, None, grad_mask]
    return tuple(t if needed else None for t, needed in zip(grads, wanted, strict=False))


gradient(ops.deform_conv2d.default, _save, _backward)
# An offset of 16 pixels in bfloat16 is only good to an eighth of one, so it keeps its dtype.
autocast(ops.deform_conv2d.default, lower=("x", "weight", "bias"))
