"""StyleGAN's filters and activations.

All are twice differentiable, as its R1 and path-length penalties need.
"""

from typing import Any

from torch import Tensor

from ..._runtime.library import fusible, gradient, ops, refuse_gradient
from ..arguments import Sizes
from ..gradients import channel_sums, wide_dtype

__all__ = ["bias_act", "filtered_lrelu", "upfirdn2d"]


def upfirdn2d(
    x: Tensor,
    f: Tensor,
    up: Sizes = 1,
    down: Sizes = 1,
    padding: Sizes = 0,
    flip_filter: bool = False,
    gain: float = 1.0,
) -> Tensor:
    """Upsamples, pads, filters and downsamples each channel of `[N, C, H, W]`, and multiplies by `gain`.

    Args:
        f: `[y taps, x taps]`, or `[taps]` for both axes, in any floating dtype. Only full overlaps are kept. It gets no
            gradient.
        up: (x, y), up to 1024. `up - 1` zeros follow each sample.
        down: (x, y), up to 1024. Every `down`-th sample is kept, from the first.
        padding: (left, right, top, bottom), of the upsampled image. A negative one crops.
        flip_filter: whether to correlate with f, and not convolve.
    """
    return ops.upfirdn2d.default(x, f, up, down, padding, flip_filter, gain)


def bias_act(
    x: Tensor,
    bias: Tensor | None = None,
    dim: int = 1,
    act: str = "linear",
    alpha: float | None = None,
    gain: float | None = None,
    clamp: float | None = None,
) -> Tensor:
    """Adds a bias along `dim`, activates, multiplies by `gain`, and clamps to ±`clamp`.

    Args:
        bias: `[x.shape[dim]]`, or None.
        act: linear, relu, lrelu, tanh, sigmoid, elu, selu, softplus or swish.
        alpha: lrelu's slope, 0.2 by default. No other activation takes one.
        gain: by default √2 for relu, lrelu and swish, and else 1.
        clamp: None for no bounds.
    """
    return ops.bias_act.default(x, bias, dim, act, alpha, gain, clamp)


def filtered_lrelu(
    x: Tensor,
    fu: Tensor | None = None,
    fd: Tensor | None = None,
    bias: Tensor | None = None,
    up: int = 1,
    down: int = 1,
    padding: Sizes = 0,
    gain: float = 2**0.5,
    slope: float = 0.2,
    clamp: float | None = None,
    flip_filter: bool = False,
) -> Tensor:
    """StyleGAN3's leaky ReLU at a higher resolution, which exists only tile by tile, in the backward too.

    It adds the bias `[C]`, and then runs `upfirdn2d(fu, up, padding, gain=up ** 2)`,
    `bias_act("lrelu", slope, gain, clamp)` and `upfirdn2d(fd, down)`. A missing filter is the identity.

    Args:
        x: `[N, C, H, W]`.
        fu: like fd, `[y taps, x taps]`, or `[taps]` for both axes.
        padding: (left, right, top, bottom) of the upsampled image, or one number for all. A negative one crops.
        flip_filter: whether to correlate with both filters, and not convolve.
    """
    return ops.filtered_lrelu.default(x, fu, fd, bias, up, down, padding, gain, slope, clamp, flip_filter)


def _save_filter(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, f, ctx.options = inputs[0], inputs[-6], inputs[-5:]
    refuse_gradient(ops.upfirdn2d.default, f=f)
    ctx.size = x.shape[2:]
    ctx.save_for_backward(f)


def _upfirdn_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return ops._upfirdn2d_transposed(grad, *ctx.size, *ctx.saved_tensors, *ctx.options), *[None] * 6


def _transposed_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return ops.upfirdn2d(grad, *ctx.saved_tensors, *ctx.options), *[None] * 8


def _save_act(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, bias, *ctx.options = inputs
    ctx.plain = ctx.options[1] == "linear" and ctx.options[3] in (None, 1) and ctx.options[4] is None
    if not ctx.plain:
        ctx.save_for_backward(x, bias)


def _act_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    needs_bias = any(ctx.needs_input_grad[1:2])
    if ctx.plain:
        return grad, channel_sums(grad, ctx.options[0]) if needs_bias else None, *[None] * 5
    grad_x, grad_bias = ops._bias_act_backward(grad, *ctx.saved_tensors, *ctx.options, 1)
    return grad_x, grad_bias if needs_bias else None, *[None] * 5


def _save_slope(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    grad, x, bias, *ctx.options, ctx.order = inputs
    ctx.save_for_backward(grad, x, bias)


def _slope_backward(ctx: Any, outer: Tensor, outer_sums: Tensor) -> tuple[Tensor | None, ...]:
    (grad, x, bias), (dim, act, *_) = ctx.saved_tensors, ctx.options
    if bias is not None:
        outer = (outer + outer_sums.reshape(-1, *[1] * (x.dim() - 1 - dim % x.dim()))).to(x.dtype)
    grad_grad = grad_x = grad_bias = None
    if ctx.needs_input_grad[0]:
        grad_grad = ops._bias_act_backward(outer, x, bias, *ctx.options, ctx.order)[0]
    if any(ctx.needs_input_grad[1:3]):
        if ctx.order == 2 and act not in ("linear", "relu", "lrelu"):
            raise NotImplementedError(f"brotensor::bias_act: act {act!r} has no third derivative")
        grad_x, grad_bias = ops._bias_act_backward(outer * grad, x, bias, *ctx.options, 2)
    return grad_grad, grad_x, None if bias is None else grad_bias, *[None] * 6


def _save_filtered(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, fu, fd, bias, *ctx.options = inputs
    refuse_gradient(ops.filtered_lrelu.default, **{name: f for name, f in (("fu", fu), ("fd", fd)) if f is not None})
    ctx.save_for_backward(x, fu, fd, bias)


def _filtered_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    needs_bias = any(ctx.needs_input_grad[3:4])  # which is a sum of x's, before that is rounded
    pull = grad.to(wide_dtype(grad)) if needs_bias else grad
    grad_x = ops._filtered_lrelu_derivative(pull, True, *ctx.saved_tensors, *ctx.options)
    return grad_x, None, None, channel_sums(grad_x) if needs_bias else None, *[None] * 7


def _save_derivative(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.transposed = inputs[1]
    _save_filtered(ctx, inputs[2:], output)


def _derivative_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """The op is piecewise linear, so its derivative does not vary with x or the bias."""
    x, _, _, bias = saved = ctx.saved_tensors
    grad_v = ops._filtered_lrelu_derivative(grad, not ctx.transposed, *saved, *ctx.options)
    flat_x, flat_bias = (
        t.new_zeros(()).expand(t.shape) if ctx.needs_input_grad[i] else None for i, t in ((2, x), (5, bias))
    )
    return grad_v, None, flat_x, None, None, flat_bias, *[None] * 7


gradient(ops.upfirdn2d.default, _save_filter, _upfirdn_backward)
gradient(ops._upfirdn2d_transposed.default, _save_filter, _transposed_backward)
gradient(ops.bias_act.default, _save_act, _act_backward)
gradient(ops._bias_act_backward.default, _save_slope, _slope_backward)
gradient(ops.filtered_lrelu.default, _save_filtered, _filtered_backward)
gradient(ops._filtered_lrelu_derivative.default, _save_derivative, _derivative_backward)

fusible("bias_act", "_bias_act_backward")
