"""Vocoders' activations."""

from typing import Any

from torch import Tensor

from ..._runtime.library import gradient, ops, refuse_gradient

__all__ = ["filtered_snake", "snake"]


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


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _save_filtered(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    refuse_gradient(ops.filtered_snake.default, up_filter=inputs[3], down_filter=inputs[4])
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, alpha, beta, *filters = ctx.saved_tensors
    op = ops._filtered_snake_backward if filters else ops._snake_backward
    grad_x, grad_alpha, grad_beta = op.default(grad, x, alpha, beta, *filters)
    return (grad_x, grad_alpha, None if beta is None else grad_beta, None, None)[: len(ctx.needs_input_grad)]


gradient(ops.snake.default, _save, _backward)
gradient(ops.filtered_snake.default, _save_filtered, _backward)
