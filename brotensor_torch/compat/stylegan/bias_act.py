"""A bias and an activation in one pass."""

from typing import NamedTuple

from torch import Tensor

from ._arguments import call, integers, number

__all__ = ["activation_funcs", "bias_act"]


class _Defaults(NamedTuple):
    def_alpha: float
    def_gain: float


# The layers read their gains from here.
activation_funcs = {
    act: _Defaults(0.2 if act == "lrelu" else 0.0, 2**0.5 if act in ("relu", "lrelu", "swish") else 1.0)
    for act in ("linear", "relu", "lrelu", "tanh", "sigmoid", "elu", "selu", "softplus", "swish")
}


def bias_act(
    x: Tensor,
    b: Tensor | None = None,
    dim: int = 1,
    act: str = "linear",
    alpha: float | None = None,
    gain: float | None = None,
    clamp: float | None = None,
    impl: str = "cuda",
) -> Tensor:
    """The op of this name. An activation that has no `alpha` takes None or its `def_alpha`, 0."""
    alpha = None if alpha == 0 and act != "lrelu" else alpha
    return call(
        "bias_act", impl, x, b, *integers("bias_act", "dim", dim, (1,)), act, *map(number, (alpha, gain, clamp))
    )
