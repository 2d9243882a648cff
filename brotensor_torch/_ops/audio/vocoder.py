"""Vocoders' activations."""

from torch import Tensor

from ..._runtime.autograd import Grads, Saved
from ..._runtime.family import Family
from ..._runtime.library import ops
from ..._runtime.records import OURS, Backward
from ..._runtime.torch_private import OpOverload

__all__ = ["filtered_snake", "snake"]

family = Family(__name__)


def snake(x: Tensor, alpha: Tensor, beta: Tensor | None = None) -> Tensor:
    """`x + sin(alpha * x) ** 2 / (beta + 1e-9)`, with parameters for each channel.

    The product in the sine is not rounded, so the result stays accurate where it is large.

    Args:
        x: `[N, C, L]`. A channels-last one gives a channels-last result.
        alpha: `[C]`. BigVGAN stores the logarithms of its parameters: exponentiate those first.
        beta: `[C]`, or None for alpha.
    """
    return ops.snake.default(x, alpha, beta)


def filtered_snake(x: Tensor, alpha: Tensor, beta: Tensor | None, up_filter: Tensor, down_filter: Tensor) -> Tensor:
    """BigVGAN's anti-aliased activation in one pass: upsample by 2, `snake`, and downsample by 2.

    Both filters see their signal's end values repeated, and the length is kept. They have no gradient.

    Args:
        x: `[N, C, L]`. A channels-last one gives a channels-last result.
        alpha: `[C]`, as for `snake`.
        beta: `[C]`, or None for alpha.
        up_filter: `[K]` or `[1, 1, K]`, with 4 to 64 taps. It is doubled, so taps that sum to 1 keep the level.
        down_filter: likewise, with 1 to 64 taps, which are used as they are.
    """
    return ops.filtered_snake.default(x, alpha, beta, up_filter, down_filter)


def _gradient(op: OpOverload) -> Backward:
    names = "x", "alpha", "beta"

    def backward(saved: Saved, grad: Tensor) -> Grads:
        return dict(zip(names, op(grad, *saved.arguments()), strict=True))

    return Backward(names, backward, saves="inputs")


family.declare("snake", cpu=OURS, gpu=OURS, gradient=_gradient(ops._snake_backward.default))
family.declare("filtered_snake", cpu=OURS, gpu=OURS, gradient=_gradient(ops._filtered_snake_backward.default))
family.declare("_snake_backward", "_filtered_snake_backward", cpu=OURS, gpu=OURS)
