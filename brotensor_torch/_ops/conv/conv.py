"""Convolutions.

Most run on ATen's kernels. On a CPU without half arithmetic, half types are computed in float32. A stride,
padding or dilation is one integer, or one for each axis.
"""

import math
from typing import Any, NamedTuple

from torch import Tensor

from ..._runtime.autograd import Grads, Saved
from ..._runtime.family import Family
from ..._runtime.library import ops
from ..._runtime.records import ATEN, GPU_DTYPES, OURS, Backward, Call, lower
from ..arguments import Sizes
from ..gradients import channel_sums

__all__ = [
    "conv1d",
    "conv1d_int8w",
    "conv2d",
    "conv2d_int8w",
    "conv3d",
    "conv3d_int8w",
    "conv_transpose1d",
    "conv_transpose2d",
]

family = Family(__name__)


def conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """`F.conv1d` on `[N, C, L]`. The result has x's dtype and layout."""
    return ops.conv1d.default(x, weight, bias, stride, padding, dilation, groups)


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """`F.conv2d` on `[N, C, H, W]`. The result has x's dtype and layout."""
    return ops.conv2d.default(x, weight, bias, stride, padding, dilation, groups)


def conv3d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """`F.conv3d` on `[N, C, D, H, W]`. The result has x's dtype and layout."""
    return ops.conv3d.default(x, weight, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """`F.conv_transpose1d` on `[N, C, L]`. The result has x's dtype and layout."""
    return ops.conv_transpose1d.default(x, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """`F.conv_transpose2d` on `[N, C, H, W]`. The result has x's dtype and layout."""
    return ops.conv_transpose2d.default(x, weight, bias, stride, padding, output_padding, groups, dilation)


def conv1d_int8w(
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """`conv1d` with the int8 weight and the scales that `quantize_int8` gives. x and the bias get gradients."""
    return ops.conv1d_int8w.default(x, weight, scales, bias, stride, padding, dilation, groups)


def conv2d_int8w(
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """`conv2d` with the int8 weight and the scales that `quantize_int8` gives. x and the bias get gradients."""
    return ops.conv2d_int8w.default(x, weight, scales, bias, stride, padding, dilation, groups)


def conv3d_int8w(
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """`conv3d` with the int8 weight and the scales that `quantize_int8` gives. x and the bias get gradients."""
    return ops.conv3d_int8w.default(x, weight, scales, bias, stride, padding, dilation, groups)


class _Geometry(NamedTuple):
    """In the order in which `_conv_backward` takes them."""

    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int
    output_padding: list[int]  # empty unless the convolution is transposed

    @classmethod
    def of(cls, call: Call) -> "_Geometry":
        return cls(call.stride, call.padding, call.dilation, call.groups, getattr(call, "output_padding", []))

    def convolve(self, x: Tensor, weight: Tensor, scales: Tensor | None = None) -> Tensor:
        axes, options = x.dim() - 2, self._asdict()
        if self.output_padding:
            return getattr(ops, f"conv_transpose{axes}d")(x, weight, **options)
        del options["output_padding"]
        if scales is None:
            return getattr(ops, f"conv{axes}d")(x, weight, **options)
        return getattr(ops, f"conv{axes}d_int8w")(x, weight, scales, **options)


def _backward(saved: Saved, grad: Tensor) -> Grads:
    operands = saved.x, saved.weight, getattr(saved, "scales", None)
    grad_x, grad_weight = ops._conv_backward.default(
        grad, *operands, *_Geometry.of(saved), saved.needs("x"), saved.needs("weight")
    )
    return {"x": grad_x, "weight": grad_weight, "bias": channel_sums(grad) if saved.needs("bias") else None}


def _double_backward(saved: Saved, outer_x: Tensor | None, outer_weight: Tensor | None) -> Grads:
    """Each gradient is bilinear in grad and the other operand, so these are convolutions and gradients too."""
    grad, x, weight, geometry = saved.grad, saved.x, saved.weight, _Geometry.of(saved)
    found: Grads = dict.fromkeys(saved.needed)
    terms = []
    if saved.wants_x and outer_x is not None:
        if saved.needs("grad"):
            terms.append(geometry.convolve(outer_x, weight, saved.scales))
        if saved.needs("weight"):
            _, found["weight"] = ops._conv_backward.default(grad, outer_x, weight, None, *geometry, False, True)
    if saved.wants_weight and outer_weight is not None:
        if saved.needs("grad"):
            terms.append(geometry.convolve(x, outer_weight))
        if saved.needs("x"):
            found["x"], _ = ops._conv_backward.default(grad, x, outer_weight, None, *geometry, True, False)
    if terms:
        found["grad"] = sum(terms[1:], terms[0])
    return found


def multiply_adds(weight: Tensor, image: Tensor) -> int:
    """Of any convolution. `image` has a channel for each row of the weight: it is the result, or the input of a
    transposed one."""
    return image.numel() * math.prod(weight.shape[1:])


def _backward_multiply_adds(call: Call) -> int:
    image = call.x if call.output_padding else call.grad
    return multiply_adds(call.weight, image) * (call.wants_x + call.wants_weight)


_OPERANDS = "x", "weight", "bias"
_FLOAT: dict[str, Any] = {
    "gradient": Backward(_OPERANDS, _backward, saves=("x", "weight"), twice=True),
    "autocast": lower(*_OPERANDS),
    "multiply_adds": lambda call: multiply_adds(call.weight, call.result),
}
_TRANSPOSED = _FLOAT | {"multiply_adds": lambda call: multiply_adds(call.weight, call.x)}
_INT8 = _FLOAT | {
    "gradient": Backward(("x", "bias"), _backward, saves=("x", "weight", "scales"), twice=True),
    "dtypes": GPU_DTYPES,
}

family.declare("conv1d", "conv3d", cpu=ATEN, gpu=ATEN, **_FLOAT)
family.declare("conv2d", cpu=OURS | ATEN, gpu=ATEN, **_FLOAT)
family.declare("conv_transpose1d", "conv_transpose2d", cpu=ATEN, gpu=ATEN, **_TRANSPOSED)
family.declare("conv1d_int8w", "conv3d_int8w", cpu=ATEN, gpu=ATEN, **_INT8)
family.declare("conv2d_int8w", cpu=OURS | ATEN, gpu=ATEN, **_INT8)
family.declare(
    "_conv_backward",
    cpu=OURS | ATEN,
    gpu=ATEN,
    gradient=Backward(("grad", "x", "weight"), _double_backward, saves="inputs", results=("grad_x", "grad_weight")),
    multiply_adds=_backward_multiply_adds,
)
