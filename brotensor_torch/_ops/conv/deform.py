"""Deformable convolution."""

from torch import Tensor

from ..._runtime.autograd import Grads, Saved
from ..._runtime.family import Family
from ..._runtime.library import ops
from ..._runtime.records import ATEN, OURS, Backward, lower
from ..arguments import Sizes
from ..gradients import channel_sums
from . import conv

__all__ = ["deform_conv2d"]

family = Family(__name__)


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


def _backward(saved: Saved, grad: Tensor) -> Grads:
    arguments = saved.arguments("x", "offset", "weight", "stride", "padding", "dilation", "mask")
    grad_x, grad_offset, grad_weight, grad_mask = ops._deform_conv2d_backward.default(
        grad, *arguments, saved.needs("x"), saved.needs("weight")
    )
    grad_bias = channel_sums(grad) if saved.needs("bias") else None
    return {"x": grad_x, "offset": grad_offset, "weight": grad_weight, "bias": grad_bias, "mask": grad_mask}


family.declare(
    "deform_conv2d",
    cpu=OURS | ATEN,
    gpu=OURS | ATEN,
    gradient=Backward(("x", "offset", "weight", "bias", "mask"), _backward, saves=("x", "offset", "weight", "mask")),
    # An offset of 16 pixels in bfloat16 is only good to an eighth of one, so it keeps its dtype.
    autocast=lower("x", "weight", "bias"),
    deterministic=False,
    multiply_adds=lambda call: conv.multiply_adds(call.weight, call.result),
)
family.declare(
    "_deform_conv2d_backward",
    cpu=OURS | ATEN,
    gpu=OURS | ATEN,
    deterministic=False,
    multiply_adds=lambda call: conv.multiply_adds(call.weight, call.grad) * (1 + call.wants_weight),
)
