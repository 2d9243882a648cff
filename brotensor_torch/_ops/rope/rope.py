"""Rotary position embedding."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch._ops import OpOverload

from ..._runtime.library import gradient, ops, refuse_gradient
from ..arguments import as_count

__all__ = ["rope", "rope_apply", "rope_apply_mrope", "rope_apply_perhead"]


def rope_apply(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, inverse: bool = False) -> Tensor:
    """Rotary position embedding: each pair (a, b) becomes `(a * cos - b * sin, a * sin + b * cos)`.

    The first R features of each head rotate, and the rest are copied. The tables get no gradient, and autocast leaves
    them in float32. transformers repeats each table along its last dimension: pass the first half.

    Args:
        x: `[B, L, H, D]`.
        cos: `[L, R/2]` or `[B, L, R/2]`, where a batch of 1 broadcasts.
        sin: of the same shape.
        interleaved: pair i is features (2i, 2i + 1), instead of (i, i + R/2).
        inverse: rotates the other way.
    """
    return ops.rope_apply.default(x, cos, sin, interleaved, inverse)


def rope_apply_perhead(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, inverse: bool = False) -> Tensor:
    """`rope_apply` with angles for each head: the tables are `[L, H, R/2]` or `[B, L, H, R/2]`."""
    return ops.rope_apply_perhead.default(x, cos, sin, interleaved, inverse)


def rope_apply_mrope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor,
    sections: Sequence[int],
    interleaved: bool = False,
    cycle_axes: bool = False,
    inverse: bool = False,
) -> Tensor:
    """Multimodal `rope_apply`: a token has a position on each of three axes, and each pair takes one of them.

    Args:
        x: `[B, L, H, D]`.
        cos: `[positions, R/2]`, like sin.
        positions: int32 or int64 `[3, B, L]`, rows of the tables. A batch of 1 broadcasts.
        sections: how many pairs each axis has. They follow one another, as in Qwen2-VL, and add up to R/2.
        cycle_axes: as in Qwen3.5, pair i takes axis `a = i % 3` if `i < 3 * sections[a]`, and else axis 0.
    """
    return ops.rope_apply_mrope.default(x, cos, sin, positions, sections, interleaved, cycle_axes, inverse)


def rope(
    x: Tensor,
    offset: Tensor | int | None = None,
    theta: float = 10000.0,
    interleaved: bool = False,
    inverse: bool = False,
) -> Tensor:
    """`rope_apply` without tables: pair i of row l turns by `(offset + l) * theta ** (-2 * i / D)`.

    The angles have float64's accuracy on every device and in every dtype.

    Args:
        x: `[B, L, H, D]`, with D even.
        offset: an integer, or an integer tensor that is 0-d or `[B]`. It may be negative.
    """
    return ops.rope.default(x, None if offset is None else as_count(offset), theta, interleaved, inverse)


def _turn_back(op: OpOverload, tensors: int) -> None:
    """The gradient is the other rotation. The arguments start with x and some tensors, and end with `inverse`."""
    names = [argument.name for argument in op._schema.arguments][1:]

    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        refuse_gradient(op, **{name: t for name, t in zip(names, inputs[1:], strict=True) if name in ("cos", "sin")})
        ctx.options = *inputs[1 + tensors : -1], not inputs[-1]
        ctx.save_for_backward(*inputs[1 : 1 + tensors])

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return op(grad, *ctx.saved_tensors, *ctx.options), *[None] * (len(ctx.needs_input_grad) - 1)

    gradient(op, save, backward)


_turn_back(ops.rope.default, 1)
_turn_back(ops.rope_apply.default, 2)
_turn_back(ops.rope_apply_perhead.default, 2)
_turn_back(ops.rope_apply_mrope.default, 3)
