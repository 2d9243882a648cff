"""Convolutions.

Most run in the vendor's library. On a CPU without half arithmetic, half types are computed in float32. A stride,
padding or dilation is one integer, or one for each axis.
"""

from typing import Any

from torch import Tensor

from ..._runtime.library import autocast, gradient, ops, refuse_gradient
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


# A geometry is (stride, padding, dilation, groups, output padding), the last of which is empty unless transposed.


def _convolve(x: Tensor, weight: Tensor, scales: Tensor | None, geometry: Any) -> Tensor:
    (stride, padding, dilation, groups, output_padding), axes = geometry, x.dim() - 2
    if output_padding:
        return getattr(ops, f"conv_transpose{axes}d")(
            x, weight, None, stride, padding, output_padding, groups, dilation
        )
    if scales is None:
        return getattr(ops, f"conv{axes}d")(x, weight, None, stride, padding, dilation, groups)
    return getattr(ops, f"conv{axes}d_int8w")(x, weight, scales, None, stride, padding, dilation, groups)


def _register(name: str) -> None:
    op = getattr(ops, name).default
    names = [argument.name for argument in op._schema.arguments]

    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        given = dict(zip(names, inputs, strict=True))
        if "scales" in given:
            refuse_gradient(op, scales=given["scales"])
        ctx.geometry = [given.get(name, []) for name in ("stride", "padding", "dilation", "groups", "output_padding")]
        ctx.save_for_backward(given["x"], given["weight"], given.get("scales"))

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        wanted = dict(zip(names, ctx.needs_input_grad, strict=False))
        grad_x, grad_weight = ops._conv_backward(grad, *ctx.saved_tensors, *ctx.geometry, wanted["x"], wanted["weight"])
        found = {"x": grad_x, "weight": grad_weight, "bias": channel_sums(grad) if wanted.get("bias") else None}
        return tuple(found[name] if needed else None for name, needed in wanted.items())

    gradient(op, save, backward)
    autocast(op, lower=("x", "weight", "bias"))


def _save_backward(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.geometry, ctx.returned = inputs[4:9], inputs[9:]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:4])


def _double_backward(ctx: Any, *outer: Tensor | None) -> tuple[Tensor | None, ...]:
    """Each gradient is bilinear in grad and the other operand, so these are convolutions and gradients too."""
    grad, x, weight, scales = ctx.saved_tensors
    as_x, as_weight = (t if returned else None for t, returned in zip(outer, ctx.returned, strict=True))
    terms, grad_x, grad_weight = [], None, None
    if ctx.needs_input_grad[0] and as_x is not None:
        terms.append(_convolve(as_x, weight, scales, ctx.geometry))
    if ctx.needs_input_grad[0] and as_weight is not None:
        terms.append(_convolve(x, as_weight, None, ctx.geometry))
    if ctx.needs_input_grad[1] and as_weight is not None:
        grad_x = ops._conv_backward(grad, x, as_weight, None, *ctx.geometry, True, False)[0]
    if ctx.needs_input_grad[2] and as_x is not None:
        grad_weight = ops._conv_backward(grad, as_x, weight, None, *ctx.geometry, False, True)[1]
    return sum(terms[1:], terms[0]) if terms else None, grad_x, grad_weight, *[None] * 8


for _name in __all__:
    _register(_name)
gradient(ops._conv_backward.default, _save_backward, _double_backward)
