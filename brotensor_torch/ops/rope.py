from typing import Any

from torch import Tensor

from .._library import gradient, ops, refuse_gradient

__all__ = ["rope_apply"]


def rope_apply(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Rotary position embedding: each pair (a, b) becomes `(a * cos - b * sin, a * sin + b * cos)`.

    The first R features of each head rotate, and the rest are copied. The tables get no gradient, and autocast leaves
    them in float32. transformers repeats each table along its last dimension: pass the first half.

    Args:
        x: `[B, L, H, D]`.
        cos: `[L, R/2]` or `[B, L, R/2]`, where a batch of 1 broadcasts.
        sin: of the same shape.
        interleaved: pair i is features (2i, 2i + 1), instead of (i, i + R/2).
    """
    return ops.rope_apply.default(x, cos, sin, interleaved)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, cos, sin, ctx.interleaved = inputs
    refuse_gradient(ops.rope_apply.default, cos=cos, sin=sin)
    ctx.save_for_backward(cos, sin)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    cos, sin = ctx.saved_tensors
    return ops.rope_apply(grad, cos, -sin, ctx.interleaved), None, None, None


gradient(ops.rope_apply.default, _save, _backward)
