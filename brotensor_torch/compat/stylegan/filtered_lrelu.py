"""StyleGAN3's anti-aliased activation."""

from torch import Tensor

from ..._ops.arguments import Sizes
from ._arguments import call, integers, number

__all__ = ["filtered_lrelu"]


def filtered_lrelu(
    x: Tensor,
    fu: Tensor | None = None,
    fd: Tensor | None = None,
    b: Tensor | None = None,
    up: int = 1,
    down: int = 1,
    padding: Sizes = 0,
    gain: float = 2**0.5,
    slope: float = 0.2,
    clamp: float | None = None,
    flip_filter: bool = False,
    impl: str = "cuda",
) -> Tensor:
    """The op of this name. The padding is one number, (x, y) or (left, right, top, bottom)."""
    op = "filtered_lrelu"
    sizes = (
        *integers(op, "up", up, (1,)),
        *integers(op, "down", down, (1,)),
        integers(op, "padding", padding, (1, 2, 4)),
    )
    return call(op, impl, x, fu, fd, b, *sizes, *map(number, (gain, slope, clamp)), bool(flip_filter))
