"""StyleGAN's filters and activations.

All are twice differentiable, as its R1 and path-length penalties need.
"""

from torch import Tensor

from ..._runtime.autograd import Grads, Saved
from ..._runtime.family import Family
from ..._runtime.flops import as_its_reference
from ..._runtime.library import defaults_of, ops
from ..._runtime.records import OURS, Backward, Call
from ..arguments import Sizes
from ..gradients import channel_sums, linear_in, wide_dtype

__all__ = ["bias_act", "filtered_lrelu", "upfirdn2d"]

family = Family(__name__)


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


_FILTERING = "f", "up", "down", "padding", "flip_filter", "gain"


def _upfirdn_backward(saved: Saved, grad: Tensor) -> Tensor:
    return ops._upfirdn2d_transposed(grad, *saved.shape_of("x")[2:], *saved.arguments(*_FILTERING))


def _transposed_backward(saved: Saved, grad: Tensor) -> Tensor:
    return ops.upfirdn2d(grad, *saved.arguments(*_FILTERING))


_ACTIVATION = "x", "bias", "dim", "act", "alpha", "gain", "clamp"


def _only_adds_bias(call: Call) -> bool:
    return call.act == "linear" and call.gain in (None, 1) and call.clamp is None


def _bias_act_backward(saved: Saved, grad: Tensor) -> Grads:
    if _only_adds_bias(saved):
        return {"x": grad, "bias": channel_sums(grad, saved.dim) if saved.needs("bias") else None}
    grad_x, grad_bias = ops._bias_act_backward(grad, *saved.arguments(*_ACTIVATION), 1)
    return {"x": grad_x, "bias": grad_bias}


def _bias_act_double_backward(saved: Saved, outer: Tensor, outer_bias: Tensor) -> Grads:
    x, activation = saved.x, saved.arguments(*_ACTIVATION)
    if saved.bias is not None:
        after_dim = x.shape[saved.dim % x.dim() + 1 :]
        outer = (outer + outer_bias.reshape(-1, *(1 for _ in after_dim))).to(x.dtype)
    found: Grads = {}
    if saved.needs("grad"):
        found["grad"], _ = ops._bias_act_backward(outer, *activation, saved.order)
    if saved.needs("x", "bias"):
        if saved.order == 2 and saved.act not in ("linear", "relu", "lrelu"):
            raise NotImplementedError(f"brotensor::bias_act: act {saved.act!r} has no third derivative")
        found["x"], found["bias"] = ops._bias_act_backward(outer * saved.grad, *activation, 2)
    return found


_FILTERED = tuple(defaults_of(ops.filtered_lrelu.default))


def _filtered_backward(saved: Saved, grad: Tensor) -> Grads:
    if not saved.needs("bias"):
        return {"x": ops._filtered_lrelu_derivative(grad, True, *saved.arguments())}
    # The bias's gradient is a sum of x's, before that is rounded.
    grad_x = ops._filtered_lrelu_derivative(grad.to(wide_dtype(grad)), True, *saved.arguments())
    return {"x": grad_x, "bias": channel_sums(grad_x)}


def _derivative_backward(saved: Saved, grad: Tensor) -> Grads:
    """The op is piecewise linear, so its derivative does not vary with x or the bias."""
    found: Grads = {"v": ops._filtered_lrelu_derivative(grad, not saved.transposed, *saved.arguments(*_FILTERED))}
    for name in ("x", "bias"):
        if saved.needs(name):
            found[name] = getattr(saved, name).new_zeros(()).expand(saved.shape_of(name))
    return found


def _declare_filter(name: str, gradient: Backward) -> None:
    family.declare(name, cpu=OURS, gpu=OURS, gradient=gradient, multiply_adds=as_its_reference)


_declare_filter("upfirdn2d", linear_in("x", _upfirdn_backward, saves=("f",)))
_declare_filter("_upfirdn2d_transposed", linear_in("x", _transposed_backward, saves=("f",)))
_declare_filter("filtered_lrelu", Backward(("x", "bias"), _filtered_backward, saves="inputs", twice=True))
_declare_filter(
    "_filtered_lrelu_derivative", Backward(("v", "x", "bias"), _derivative_backward, saves=("x", "fu", "fd", "bias"))
)
family.declare(
    "bias_act",
    cpu=OURS,
    gpu=OURS,
    gradient=Backward(
        ("x", "bias"), _bias_act_backward, saves=lambda call: () if _only_adds_bias(call) else ("x", "bias"), twice=True
    ),
    fusible=True,
)
family.declare(
    "_bias_act_backward",
    cpu=OURS,
    gpu=OURS,
    gradient=Backward(
        ("grad", "x", "bias"),
        _bias_act_double_backward,
        saves="inputs",
        results=("grad_x", "grad_bias"),
        materialize_grads=True,
    ),
    fusible=True,
)
