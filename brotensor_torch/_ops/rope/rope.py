"""Rotary position embedding."""

from collections.abc import Sequence

from torch import Tensor

from ..._runtime.autograd import Saved
from ..._runtime.family import Family
from ..._runtime.library import ops
from ..._runtime.records import OURS
from ..arguments import as_count
from ..gradients import linear_in

__all__ = ["rope", "rope_apply", "rope_apply_mrope", "rope_apply_perhead"]

family = Family(__name__)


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


def _rotate_back(saved: Saved, grad: Tensor) -> Tensor:
    saved.x, saved.inverse = grad, not saved.inverse
    return saved.op(*saved.arguments())


def _declare(name: str, *tables: str) -> None:
    family.declare(name, cpu=OURS, gpu=OURS, gradient=linear_in("x", _rotate_back, saves=tables))


_declare("rope", "offset")
_declare("rope_apply", "cos", "sin")
_declare("rope_apply_perhead", "cos", "sin")
_declare("rope_apply_mrope", "cos", "sin", "positions")
